#!/usr/bin/env bash
# Proves a GPU host: builds Horovod with NCCL, compares training with the CPU's, and times it.
#
#   scripts/gpu-check.sh [--bundle FILE] [--out FOLDER] [--device cuda|cpu] [PART ...]
#
# With no PART it runs all. `install` is always done first, which takes seconds the second time;
# name it alone to do no more. Each other part adds at most 9 minutes. All calls' results go into
# FOLDER/gpu-check.json (default: ./gpu-check). --device cpu is a rehearsal without a GPU.
# docs/gpu-check.md lists the parts.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

out=gpu-check device=cuda parts=() only_install=no install=(--extras none)
while [ $# -gt 0 ]; do
  case $1 in
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --bundle | --out | --device) [ $# -gt 1 ] || fail "$1 needs a value. See --help." ;;&
    --bundle) install+=(--bundle "$2") && shift ;;
    --out) out=$2 && shift ;;
    --device) device=$2 && shift ;;
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    -*) fail "There is no flag $1. See --help." ;;
    install) only_install=yes ;;
    *) parts+=("$1") ;;
  esac
  shift
done
[[ $device =~ ^(cuda|cpu)$ ]] || fail "--device cannot be $device. Give cuda, or cpu to rehearse."
# An earlier build for several kinds of GPU stays as it is.
[ "$device" = cpu ] || [ -s "$venv/ringdance-cuda-architectures" ] || install+=(--device gpu)
mkdir -p "$out"
out=$(realpath "$out")

began=$SECONDS installed=true
"$root/scripts/install.sh" "${install[@]}" 2>&1 | tee "$out/install.log" || installed=false
[ -x "$venv/bin/python" ] || exit 1
"$venv/bin/python" - "$out" "$installed" $((SECONDS - began)) <<'PYTHON'
import json, sys
from pathlib import Path

folder, installed, seconds = Path(sys.argv[1]), sys.argv[2] == "true", int(sys.argv[3])
log = (folder / "install.log").read_text(errors="replace")
begins = log.rfind("\nHorovod " if installed else "\nerror: ") + 1
result = {"ok": installed, "seconds": seconds, "detail": log[begins:].strip()[-2000:]}
(folder / "install.json").write_text(json.dumps(result))
PYTHON
if [ "$only_install" = yes ] && [ ${#parts[@]} -eq 0 ]; then
  "$installed"
  exit
fi

# After a failed build too, since the checks under torchrun need no Horovod.
cd "$root"
export PATH="$venv/bin:$PATH"
exec python -m benchmarks.gpu_check "${parts[@]}" --out "$out" --device "$device"
