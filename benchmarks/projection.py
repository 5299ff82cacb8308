"""Projects ResNet-50's scaling on GPUs, from this host's fitted link and from nominal ones.

python -m benchmarks.projection [--compute-ms MS]
"""

import argparse
import sys

from benchmarks.measure import describe_machine
from ringdance.bench.launching import launch_words, measure
from ringdance.bench.projection import RANKS, fit_link, project

_RESNET50_BYTES = 4 * 25_557_032


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compute-ms", type=float, default=56, help="default: an H200, batch 256")
    options = parser.parse_args()
    row = measure(launch_words(None, 2), "training", 1, ["--dataset", "synthetic", "-a", "lenet"])
    if (fitted := fit_link(row["allreduce_seconds"], row["wire_seconds"], 2)) is None:
        sys.exit("The times of the allreduce fit no line. Try again on an idle machine.")
    links = {f"as fitted: {fitted.bytes_per_second * 8e-9:.1f} Gbit/s": fitted}
    links |= {f"{n} Gbit/s": fitted._replace(bytes_per_second=n * 1e9 / 8) for n in (25, 100, 400)}
    print(describe_machine())
    print(
        f"Latency {1e6 * fitted.latency_seconds:.0f} us, delay {1e3 * fitted.delay_seconds:.1f} ms"
    )
    print(f"| Bandwidth of each GPU | {' | '.join(map(str, RANKS))} |\n|---|{'---|' * len(RANKS)}")
    for name, link in links.items():
        steps = project(link, options.compute_ms / 1000, _RESNET50_BYTES)
        cells = [f"{step['efficiency']:.0%}" for step in steps]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
