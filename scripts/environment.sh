# Sourced by the other scripts: where the checkout and its environment are, and how to make one.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$(realpath -ms "${RINGDANCE_VENV:-$root/.venv}")

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

# Prints the first Python that is new enough.
find_python() {
  local candidates=(python3 python3.13 python3.12 python3.11) candidate
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      command -v "$candidate"
      return
    fi
  done
  return 1
}

require_python() {
  find_python || fail "${PYTHON:-Python} is not there, or is older than Python 3.11.
Install Python 3.11 or later, or name it: PYTHON=/path/to/python3.11"
}

# A fresh Debian or Ubuntu has no Python, or one that cannot put pip into an environment.
install_system_python() {
  local python as_root=()
  python=$(find_python) && "$python" -c 'import ensurepip' 2>/dev/null && return
  command -v apt-get >/dev/null || return 0
  if [ "$(id -u)" != 0 ]; then
    as_root=(sudo -n)
    sudo -n true 2>/dev/null || return 0
  fi
  echo "Running: apt-get install -y python3 python3-venv ca-certificates"
  "${as_root[@]}" apt-get update &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y python3 python3-venv ca-certificates || true
}

# Makes the environment in the folder $1. If it gets no pip here, the installer adds one.
make_environment() {
  local python flags=()
  python=$(require_python) || exit 1
  "$python" -c 'import ensurepip' 2>/dev/null || flags=(--without-pip)
  "$python" -m venv "${flags[@]}" "$1" || fail "$python could not make the environment $1.
Check that its folder can be written, or name another: RINGDANCE_VENV=/path/to/folder"
}

# Runs one of the checkout's modules with the Python $1, before ringdance is installed there.
run_module() {
  local python=$1
  shift
  # Not through PYTHONPATH, which pip and Horovod's build would inherit.
  "$python" -P -c 'import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module(sys.argv.pop(1), run_name="__main__")' "$root" "$@"
}
