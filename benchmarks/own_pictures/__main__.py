"""The probe, auto, fine-tuning, the audit and int8 on real pictures, each beside its peer.

python -m benchmarks.own_pictures FOLDER [PART ...] [--rounds N]

FOLDER has clothing.zip and scenes.zip. The parts are probe, auto, scenes, audit and int8.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.measure import KEEP_MEMORY, ROOT, describe_machine, measure
from benchmarks.own_pictures.tables import clothing_table, read_table, scenes_table, write_table

SIZE = 140
_INPUT = ["--image-size", SIZE, "--resize-mode", "squash"]
_RINGDANCE = Path(sys.executable).with_name("ringdance")
_CHANGED_SHARE, _COPIES = 0.05, 100


class Round:
    """One round of measurements, in a folder of its own. `seed` draws the validation split."""

    def __init__(self, sets: Path, folder: Path, seed: int) -> None:
        self.sets, self.folder, self.seed = sets, folder, seed
        self.table = clothing_table(sets / "clothing.zip", folder)

    def probe(self) -> None:
        theirs = self._peer("script")
        first = self._train("probe", "probe, first call", "first", theirs)
        self._train("probe", "probe, second call", "first", first)

    def auto(self) -> None:
        theirs = self._peer("fastai")
        for name, share in (("a third of its time", 1 / 3), ("its time", 1)):
            limit = ["--time-limit", f"{theirs * share:.0f}s"]
            self._train("auto", f"auto in {name}", name, theirs, *limit)

    def scenes(self) -> None:
        table, out = scenes_table(self.sets / "scenes.zip", self.folder), self.folder / "scenes-run"
        seconds = self._main("first", table, "--multi-label", "--recipe", "probe", "--out", out)
        _row("probe on scenes", {}, seconds, f"mAP {_test_scores(out)['map']:.1f}")

    def audit(self) -> None:
        rows, draw = read_table(self.table), random.Random(self.seed)
        classes = sorted({row["label"] for row in rows})
        changed = draw.sample(rows, int(_CHANGED_SHARE * len(rows)))
        for row in changed:
            row["label"] = draw.choice([name for name in classes if name != row["label"]])
        first = self._audited(rows, "labels")["label"][: len(changed)]
        found = len({Path(row["image"]).name for row in changed} & set(first))
        _row("audit", {}, None, f"{found} of {len(changed)} changed labels come first")

        rows = read_table(self.table)
        copies = [self._copy(row, draw) for row in draw.sample(rows, _COPIES)]
        listed = self._audited(rows + copies, "copies")
        repeats = {*listed["duplicate"], *listed["leak"]}
        found = len({Path(row["image"]).name for row in copies} & repeats)
        _row("audit", {}, None, f"{found} of {_COPIES} copies, and {len(repeats) - found} others")

    def int8(self) -> None:
        self._train("probe", "probe", "first", None)
        export = ["export", self.folder / "run", "-o", self.folder / "small.onnx", "--int8"]
        exported = measure([_RINGDANCE, *export, "--max-drop", 100])
        _row("int8", {}, exported.seconds, exported.output.partition("It has ")[2].strip())

    def _peer(self, name: str) -> float:
        command = [sys.executable, "-m", f"{__package__}.peers", name, self.table, SIZE]
        run = measure(command, KEEP_MEMORY)
        _row(name, json.loads(run.output.splitlines()[-1]), run.seconds)
        return run.seconds

    def _train(
        self, recipe: str, title: str, cache: str, compared: float | None, *flags: object
    ) -> float:
        out = self.folder / "run"
        shutil.rmtree(out, ignore_errors=True)
        chosen = ["--recipe", recipe, "--group-column", "sender", "--out", out, *flags]
        seconds = self._main(cache, self.table, *chosen)
        _row(title, _test_scores(out), seconds, f"{seconds / compared:.3f} x" if compared else "")
        return seconds

    def _main(self, cache: str, *flags: object) -> float:
        split = ["--val-fraction", 0.1, "--seed", self.seed]
        command = [sys.executable, ROOT / "main.py", *flags, *_INPUT, *split]
        return measure(command, self._cache(cache)).seconds

    def _cache(self, name: str) -> dict[str, str]:
        """Each name has its own cache of features. The downloaded weights are shared."""
        from huggingface_hub.constants import HF_HOME

        return {"XDG_CACHE_HOME": str(self.folder / "caches" / name), "HF_HOME": HF_HOME}

    def _audited(self, rows: list[dict[str, str]], name: str) -> dict[str, list[str]]:
        """The names of the files that each kind of finding lists. A copy's original counts too."""
        table, out = self.table.with_name(f"{name}.csv"), self.folder / f"{name}.csv"
        write_table(table, list(rows[0]), (list(row.values()) for row in rows))
        measure([_RINGDANCE, "data", "audit", table, *_INPUT, "-o", out], self._cache("first"))
        listed: dict[str, list[str]] = {"label": [], "duplicate": [], "leak": []}
        for row in read_table(out):
            names = [Path(row[column]).name for column in ("path", "other_path")]
            listed[row["kind"]].append(names[names[1].startswith("copy-")])
        return listed

    def _copy(self, row: dict[str, str], draw: random.Random) -> dict[str, str]:
        """A row for a copy at half to twice the size, with a JPEG quality of 30 to 90."""
        name, scale = f"images/copy-{Path(row['image']).name}", 2 ** draw.uniform(-1, 1)
        with Image.open(self.table.parent / row["image"]) as image:
            resized = image.resize((round(image.width * scale), round(image.height * scale)))
        resized.save(self.table.parent / name, quality=draw.randint(30, 90))
        return row | {"image": name}


def _test_scores(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())["test"]


def _row(title: str, scores: dict[str, Any], seconds: float | None, remark: str = "") -> None:
    values = [scores.get("balanced_accuracy"), scores.get("top1"), seconds]
    cells = ["" if value is None else f"{value:.1f}" for value in values]
    print(f"| {' | '.join([title, *cells, remark])} |", flush=True)


def main() -> None:
    known = ["probe", "auto", "scenes", "audit", "int8"]
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("sets", type=Path, metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(known)}")
    print(describe_machine("torch", "transformers"))
    print("| | Balanced accuracy | Top-1 | Seconds | |\n|---|---|---|---|---|", flush=True)
    for seed in range(options.first_seed, options.first_seed + options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            one_round = Round(options.sets, Path(folder), seed)
            for part in options.parts or known:
                getattr(one_round, part)()


if __name__ == "__main__":
    main()
