#!/usr/bin/env bash
# Installs, then trains on 2 ranks under horovodrun. With no flags, on the built-in demo data.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/install.sh"

[ $# -gt 0 ] || set -- --dataset demo --recipe cifar-quick --global-batch-size 100
# Two ranks cannot share one GPU.
if [ "$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -eq 1 ]; then set -- --device cpu "$@"; fi
exec "$root/.venv/bin/horovodrun" -np 2 --mpi-args="--mca orte_tag_output 0" \
  "$root/.venv/bin/python" "$root/main_horovod.py" "$@"
