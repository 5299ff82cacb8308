#!/usr/bin/env bash
# Installs what training needs, then trains on 2 ranks under horovodrun.
# With no flags, it trains on the built-in demo data.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
"$root/scripts/install.sh" --extras none

[ $# -gt 0 ] || set -- --dataset demo --recipe cifar-quick --global-batch-size 100
ranks=2
if [ -e "$venv/ringdance-cuda-architectures" ] && [ ! -s "$venv/ringdance-cuda-architectures" ]; then
  set -- --device cpu "$@" # As the installer was told.
elif [ "$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -eq 1 ]; then
  ranks=1 # A GPU takes one rank.
fi
export PATH="$venv/bin:$PATH"
exec horovodrun -np "$ranks" "$venv/bin/python" "$root/main_horovod.py" "$@"
