"""Find likely wrong labels, duplicates, and leaks between the splits."""

import argparse

from ringdance.commands.outputs import add_output_arguments, check_output, writing
from ringdance.commands.protected import refuse_inputs, refuse_training_data
from ringdance.utils import UserError, printable, require, say

TAKES_TRAINER_FLAGS = True
EXAMPLES = """\
  ringdance data audit photos -o audit.html
  ringdance data audit labels.csv --image-size 140 --resize-mode squash -o audit.csv

DATA and all other flags, such as --weights, are the trainer's. The features are those of
--recipe probe, and the two share them."""
_PAGES = (".html", ".htm")
_OF_A_RUN = ("recipe", "probe", "resume", "auto_resume", "evaluate", "dry_run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the file to write."""
    about = "Write a table that ends in .csv, or a page of pictures that ends in .html."
    add_output_arguments(parser, about, "audit.csv")


def run(options: argparse.Namespace) -> int:
    """Write the findings, and return the exit code."""
    from ringdance.config.flags import parse_flags
    from ringdance.config.probe_settings import idle_under_probe
    from ringdance.config.resolve import combine_typed
    from ringdance.config.settings import flag

    flags, out = parse_flags(options.trainer_flags), options.out
    typed = combine_typed(flags)
    of_training = idle_under_probe(typed)
    if flags.get("open_set"):
        raise UserError(
            "An audit compares the splits' classes, so it has no --open-set.\n"
            "Audit each split's folder by itself."
        )
    for name in (*_OF_A_RUN, *of_training):
        if flags.get(name, False) is not False:
            raise UserError(
                f"{flag(name)} is for a run, and an audit makes none.\n"
                "Leave it out. To use a run's features, give --weights RUN."
            )
    if not typed.keys() & {"data", "dataset", "train_dir", "labels"}:
        raise UserError("No data is named.\nGive DATA, as you would to the trainer.")
    refuse_inputs(out, flags["config"])
    refuse_training_data(out, typed)
    check_output(out, options.overwrite, (".csv", *_PAGES))
    require("The audit", "audit", "faiss")
    from ringdance.audit.findings import open_audit
    from ringdance.audit.page import render

    # A --config file, such as a run's, may also have the settings of its training.
    left_out = {*_OF_A_RUN, *of_training, "enable_model_parallel"}
    with open_audit(
        {name: value for name, value in typed.items() if name not in left_out}
    ) as audit:
        content = render(audit) if out.suffix.lower() in _PAGES else audit.as_csv()
    with writing(out, options.overwrite) as file:
        file.write(content)
    counts = ", ".join(f"{kind} {len(findings):,}" for kind, findings in audit.findings.items())
    say(printable(f"Wrote {out}. Findings in {len(audit.images):,} images: {counts}."))
    return 0
