"""The small files of runs with chosen settings and scores, for the tools that compare runs."""

import json
import os
from pathlib import Path

from ringdance.config.files import format_config
from ringdance.config.resolve import Ranks, resolve_new


def write_run(folder, scores, *, status="finished", changed=None, metrics=None, **typed):
    """Write a run whose epochs have these top-1 `scores`. The validation loss is 100 / top-1."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    typed = {"dataset": "cifar10", "arch": "lenet", "epochs": len(scores)} | typed
    (folder / "config.toml").write_text(format_config(resolve_new(typed, Ranks(1)).settings))
    records = []
    for epoch, top1 in enumerate(scores, 1):
        val = {"count": 100, "correct1": 1, "top1": top1, "top5": 99.0, "loss": 100 / top1}
        position = {"kind": "epoch", "time": 0, "step": 10 * epoch, "epoch": epoch}
        records.append(position | {"val": val | (metrics or {})})
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    summary = {"status": status, "epochs": len(scores), "best_top1": max(scores, default=None)}
    (folder / "summary.json").write_text(json.dumps(summary))
    if changed:
        for file in folder.iterdir():
            os.utime(file, (changed, changed))
    return folder


def write_scored_run(folder, metric, val, test=None, **typed):
    """Write a run of one epoch that `metric` has picked. Its interval is 1 to each side."""
    val = {"loss": 1} | val
    folder = write_run(folder, [val["top1"]], metrics=val, best_metric=metric, **typed)
    summary = json.loads((folder / "summary.json").read_text())
    best = {"metric": metric, "value": val[metric], "lower_is_better": metric == "loss", "epoch": 1}
    summary["best"] = best | {"interval": [val[metric] - 1, val[metric] + 1], "val": val}
    (folder / "summary.json").write_text(json.dumps(summary | ({"test": test} if test else {})))
    return folder
