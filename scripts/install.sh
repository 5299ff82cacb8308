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

case " $* " in
  *" --help "* | *" -h "*)
    python=$(require_python) || exit 1
    run_module "$python" ringdance.install --help
    exit
    ;;
  *" --no-system-packages "* | *" --bundle"*) ;;
  *) "$venv/bin/python" -c 'import pip' 2>/dev/null || install_system_python ;;
esac
"$venv/bin/python" -c '' 2>/dev/null || make_environment "$venv"
host_python=$(find_python || echo "${PYTHON:-python3}")
run_module "$venv/bin/python" ringdance.install --host-python "$host_python" "$@"
