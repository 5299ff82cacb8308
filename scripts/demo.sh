#!/usr/bin/env bash
# Installs, then trains on 2 ranks under horovodrun. With no flags, on the built-in demo data.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/install.sh"

[ $# -gt 0 ] || set -- --dataset demo --recipe cifar-quick --global-batch-size 100
exec "$root/.venv/bin/horovodrun" -np 2 --mpi-args="--mca orte_tag_output 0" \
  "$root/.venv/bin/python" "$root/main_horovod.py" "$@"
