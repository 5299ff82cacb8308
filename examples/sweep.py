"""Try several learning rates, each with several seeds.

    python examples/sweep.py
    ringdance runs sweep --sort top1
    ringdance report sweep/* -o sweep.html

If the sweep is stopped, the same command goes on where it was.
"""

import statistics

import ringdance

LEARNING_RATES = (0.0003, 0.003)
SEEDS = (0, 1)


def top1(lr: float, seed: int) -> float:
    """Train one run, unless it has finished before, and return its best accuracy."""
    result = ringdance.train(
        dataset="demo",
        model="lenet",
        optimizer="adamw",
        lr=lr,
        seed=seed,
        epochs=2,
        global_batch_size=50,
        out=f"sweep/lr{lr}-seed{seed}",
        auto_resume=True,
        quiet=True,
    )
    return result.summary["best_top1"]


def main() -> None:
    for lr in LEARNING_RATES:
        scores = [top1(lr, seed) for seed in SEEDS]
        print(f"lr {lr}: top-1 {statistics.mean(scores):.1f}% ± {statistics.stdev(scores):.1f}")


if __name__ == "__main__":
    main()
