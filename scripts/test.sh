#!/usr/bin/env bash
# Installs, then runs the linter, the type checker and the tests.
# --quick leaves out the tests that start processes, and --all adds the longest.
# Other arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"
scripts/install.sh --extras all
export PATH="$venv/bin:$PATH"

if [ "${1:-}" = --quick ]; then
  shift
  set -- -m "not slow and not long" "$@"
elif [ "${1:-}" = --all ]; then
  shift
  set -- -m "" "$@"
fi
ruff check .
ruff format --check .
mypy
# Otherwise each of the many processes compiles the project anew under PYTHONDONTWRITEBYTECODE.
python -m compileall -q ./*.py benchmarks models parallel ringdance tests
pytest -n 2 --dist worksteal "$@"
