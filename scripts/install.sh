#!/usr/bin/env bash
# Makes .venv with everything, Horovod included. Quick when that is already done.
# PYTHON picks the interpreter, and RINGDANCE_TORCH other torch and torchvision requirements.
# Flags go to Horovod's installer: --device auto|cpu|gpu, --rebuild, --no-system-packages.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

find_python() {
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "Python 3.11 or later was not found.
Install it, or name it: PYTHON=/path/to/python3.11 scripts/install.sh"
}

case "$(uname -s) $(uname -m)" in
  "Linux x86_64") tried_torch="torch==2.14.1 torchvision==0.29.1" ;;
  "Linux aarch64") tried_torch="torch==2.9.1 torchvision==0.24.1" ;;
  *) fail "This script serves Linux on x86_64 and aarch64.
Elsewhere, install without Horovod and use main.py: pip install ." ;;
esac

if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
  python=$(find_python)
  "$python" -m venv .venv || fail "$python could not make a virtual environment.
On Debian and Ubuntu, run: sudo apt-get install -y python3-venv python3-dev"
fi

# A choice of torch outlasts the call that made it, because demo.sh and test.sh call this script.
if [ -n "${RINGDANCE_TORCH:-}" ]; then
  torch=$RINGDANCE_TORCH
else
  torch=$(cat .venv/ringdance-torch 2>/dev/null || echo "$tried_torch")
fi
wanted="$PWD $torch $(cat setup.cfg pyproject.toml | sha256sum)"
if [ "$(cat .venv/ringdance-installed 2>/dev/null)" != "$wanted" ]; then
  read -ra requirements <<<"$torch"
  .venv/bin/python -m pip install --upgrade pip setuptools
  .venv/bin/python -m pip install "${requirements[@]}" --editable ".[horovod,dali,onnx,parquet,plots,timm,wandb,dev]"
  [ -z "${RINGDANCE_TORCH:-}" ] || echo "$torch" >.venv/ringdance-torch
  echo "$wanted" >.venv/ringdance-installed
  is_new=yes
fi

.venv/bin/python -m ringdance.install "$@"
[ -z "${is_new:-}" ] || .venv/bin/python -m ringdance.kernels
