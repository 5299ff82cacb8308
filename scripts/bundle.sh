#!/usr/bin/env bash
# Makes a bundle for a host without a network. It installs nothing here. --help lists the flags.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
make_environment "$scratch"
run_module "$scratch/bin/python" ringdance.install.bundle "$@"
