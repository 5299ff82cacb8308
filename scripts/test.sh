#!/usr/bin/env bash
# Installs, then runs the linter, the type checker and the tests.
# --quick leaves out the tests that start processes, and --all adds the longest.
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh

if [ "${1:-}" = --quick ]; then
  shift
  set -- -m "not slow and not long" "$@"
elif [ "${1:-}" = --all ]; then
  shift
  set -- -m "" "$@"
fi
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/pytest -n 2 --dist worksteal "$@"
