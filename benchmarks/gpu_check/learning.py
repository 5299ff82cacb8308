"""Checks of runs that round too coarsely to be compared with the CPU's: they must learn."""

from benchmarks.gpu_check.trial import Finding, Trial, read_summary, read_weights

_SHAPES = "--dataset demo --recipe cifar-quick --global-batch-size 100"
# A rehearsal takes too few steps to learn. It must get through them, and keep finite weights.
_REHEARSED = "--image-size 16 --global-batch-size 4 --stop-after-steps 4"


def _learns(trial: Trial, flags: str, least_top1: float, score: str = "val") -> Finding:
    trial.train(f"{flags} --out run")
    summary, weights = read_summary("run"), read_weights("run").values()
    if not all(tensor.is_cpu and tensor.isfinite().all() for tensor in weights):
        return Finding(False, "The saved weights are not finite, or not on the CPU.")
    values = {"steps": summary["steps"], "skipped_steps": summary["skipped_steps"]}
    steps = f"{summary['steps']} steps ({summary['skipped_steps']} skipped)"
    if summary["status"] != "finished":
        return Finding(trial.is_rehearsal, f"It took {steps}.", values)
    top1 = summary[score]["top1"]
    detail = f"Top-1 is {top1:.1f}% after {steps}. It must exceed {least_top1:g}%."
    return Finding(top1 > least_top1, detail, values | {"top1": top1})


def learns_shapes(trial: Trial, flags: str) -> Finding:
    smaller = trial.choose(on_gpu="", in_rehearsal=_REHEARSED)
    return _learns(trial, f"{_SHAPES} {flags} {smaller}", least_top1=95)


def learns_compiled(trial: Trial) -> Finding:
    """The buckets are small, so that several ranks compile the network in parts."""
    from torch._dynamo.utils import counters

    smaller = trial.choose(on_gpu="", in_rehearsal=f"{_REHEARSED} -a lenet --precision fp32")
    graphs_before = counters["stats"]["unique_graphs"]
    finding = _learns(trial, f"{_SHAPES} --compile --bucket-mb 0.5 {smaller}", least_top1=95)
    if counters["stats"]["unique_graphs"] == graphs_before:
        return Finding(False, f"No graph was compiled. {finding.detail}", finding.values)
    return finding


def learns_by_recipe(trial: Trial, recipe: str) -> Finding:
    """The record recipes, which compile their network on a GPU."""
    import torch._dynamo

    torch._dynamo.reset()  # Earlier networks would count against the limit on recompilations.
    size = trial.choose(on_gpu="--global-batch-size 128", in_rehearsal=_REHEARSED)
    flags = f"--dataset demo --recipe {recipe} --epochs 8 {size}"
    return _learns(trial, flags, least_top1=90, score="val_tta")


def learns_growing_photographs(trial: Trial) -> Finding:
    size = trial.choose(on_gpu="-j 3", in_rehearsal="-a lenet --image-size 64 --stop-after-steps 4")
    run = "-a resnet18 --global-batch-size 12 --lr 0.01 --epochs 12"
    flags = f"{trial.photographs()} --recipe imagenet-fast {run} {size}"
    return _learns(trial, flags, least_top1=90)
