#!/usr/bin/env bash
# Makes .venv with ringdance, torch and Horovod. Quick when that is already done.
# PYTHON picks the interpreter, RINGDANCE_TORCH other requirements for torch and torchvision, and
# RINGDANCE_VENV another folder. --help lists the flags.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

case "$(uname -s) $(uname -m)" in
  "Linux x86_64" | "Linux aarch64") ;;
  *) fail "This script serves Linux on x86_64 and aarch64.
Elsewhere, install without Horovod and use main.py: pip install ." ;;
esac

if ! "$venv/bin/python" -c '' 2>/dev/null; then
  case " $* " in
    *" --no-system-packages "* | *" --bundle"* | *" --help "* | *" -h "*) ;;
    *) install_system_python ;;
  esac
  make_environment "$venv"
fi
run_module "$venv/bin/python" ringdance.install --host-python "$(find_python || true)" "$@"
