"""Checks ringdance on this host's GPU, and writes gpu-check.json, gpu-check.log and a table.

python -m benchmarks.gpu_check [PART ...] [--out FOLDER] [--device cuda|cpu]
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.runner import run_parts
from benchmarks.measure import ROOT
from utils import RunError, say


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {', '.join(PARTS)}")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "checkpoints" / "gpu-check",
        metavar="FOLDER",
        help="The folder for the results. Rows of parts that ran earlier are kept.",
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses the checks with small sizes, and shows nothing about a GPU.",
    )
    options = parser.parse_args()
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name}; choose from {', '.join(PARTS)}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the ranks are ended on the way out.
        signal.signal(number, signal.default_int_handler)
    chosen = {name: PARTS[name] for name in options.parts or PARTS}
    try:
        return run_parts(chosen, options.out, options.device)
    except RunError as error:
        say(f"error: {error}", sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        say(f"Interrupted. The rows so far are in {options.out}.", sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
