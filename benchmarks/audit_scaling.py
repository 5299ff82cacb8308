"""The time and memory of the audit's searches, on drawn features of 20 classes.

python -m benchmarks.audit_scaling [COUNT ...]
"""

import argparse
import json
import sys
import time

from benchmarks.measure import describe_machine, measure

_WIDTH, _CLASSES, _HIDDEN = 768, 20, 64


def audit(count: int) -> dict[str, float]:
    """Audit `count` vectors, among which are wrong labels and copies."""
    import faiss  # noqa: F401  # So that the memory before the audit includes it.
    import numpy as np
    import psutil
    import torch

    from ringdance.audit.copies import find_copies
    from ringdance.audit.labels import doubted_labels, held_out_logits

    before = psutil.Process().memory_info().rss
    torch.manual_seed(0)
    labels, planted = torch.randint(_CLASSES, (count,)), count // 100
    # As in real features, most of the variance lies along few axes.
    hidden = torch.randn(count, _HIDDEN) + 0.5 * torch.randn(_CLASSES, _HIDDEN)[labels]
    features = torch.randn(count, _WIDTH).addmm_(hidden, torch.randn(_HIDDEN, _WIDTH) / 4)
    pixels = torch.randn(count, 24 * 24)
    for rows in (features, pixels):
        rows[-planted:] = rows[:planted] + 0.1 * torch.randn_like(rows[:planted])
    labels[:planted] = (labels[:planted] + 1) % _CLASSES

    began = time.perf_counter()
    doubted_labels(held_out_logits(features, labels, _CLASSES, 0), labels)
    middle = time.perf_counter()
    copies = find_copies(features, pixels, np.zeros(count, int))
    seconds = {"labels": middle - began, "copies": time.perf_counter() - middle}
    return seconds | {"before": before / 2**20, "found": len(copies.images) / planted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000], metavar="COUNT")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(json.dumps(audit(options.counts[0])))
        return
    print(describe_machine("torch", "faiss-cpu"))
    print("| Vectors | Seconds for labels | Seconds for copies | Copies found | Peak MiB |")
    print("|---|---|---|---|---|", flush=True)
    for count in options.counts:
        run = measure([sys.executable, "-m", "benchmarks.audit_scaling", "--once", count])
        found = json.loads(run.output.splitlines()[-1])
        cells = f"{found['labels']:.1f} | {found['copies']:.1f} | {found['found']:.1%}"
        print(f"| {count:,} | {cells} | {run.peak_mib - found['before']:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
