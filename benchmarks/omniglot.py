"""Recall at 1 on Omniglot's unseen alphabets, with a sharded margin on two ranks.

python -m benchmarks.omniglot FOLDER [--seeds 0 1 2] [further flags of the trainer]

FOLDER has images_background_small1.zip and images_background_small2.zip.
"""

import argparse
import json
import statistics
import tempfile
import zipfile
from pathlib import Path

from benchmarks.measure import ROOT, describe_machine, horovodrun, measure


def lay_out(zips: Path, folder: Path) -> None:
    """Unpack the first set as train/, and the second set's other alphabets as val/."""
    for number, split in ((1, "train"), (2, "val")):
        name = f"images_background_small{number}"
        with zipfile.ZipFile(zips / f"{name}.zip") as archive:
            archive.extractall(folder)
        (folder / split).mkdir()
        for alphabet in (folder / name).iterdir():
            if not (folder / "train" / alphabet.name).exists():
                alphabet.rename(folder / split / alphabet.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("zips", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, further = parser.parse_known_args()

    print(describe_machine())
    print("| Seed | Images | Recall at 1 | Recall at 5 | TAR at a FAR of 0.001 | Seconds |")
    print("|---" * 6 + "|")
    recalls = []
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary)
        lay_out(options.zips, data)
        flags = [
            "--train-dir",
            data / "train",
            "--val-dir",
            data / "val",
            "--class-folders",
            "leaf",
        ]
        flags += ["--recipe", "embedding", "--enable-model-parallel", *further]
        for seed in options.seeds:
            out = data / f"run-{seed}"
            script = [*horovodrun(2), ROOT / "main_horovod.py"]
            run = measure([*script, *flags, "--seed", seed, "--out", out])
            # The last epoch's scores, since best.pt is picked on these very images.
            val = json.loads((out / "summary.json").read_text())["val"]
            recalls.append(val["recall_at_1"])
            names = ("recall_at_1", "recall_at_5", "tar_at_far_0.001")
            scores = " | ".join(f"{val[name]:.2f}" for name in names)
            print(f"| {seed} | {val['count']:,} | {scores} | {run.seconds:.0f} |", flush=True)
    print(f"mean recall at 1: {statistics.mean(recalls):.2f}")


if __name__ == "__main__":
    main()
