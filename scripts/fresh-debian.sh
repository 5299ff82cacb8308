#!/usr/bin/env bash
# Runs a command in a copy of this checkout, in a new and minimal Debian 13. It needs root.
#
#   scripts/fresh-debian.sh FOLDER root|user COMMAND...
#
# As `root`, the system has not even Python. As `user`, it has Python and no compiler, cmake or MPI,
# and the command has no way to become root. FOLDER must be new, and is left for inspection.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

[[ $# -ge 3 && $2 =~ ^(root|user)$ ]] || fail "Use: $0 FOLDER root|user COMMAND..."
[ "$(id -u)" = 0 ] || fail "debootstrap and chroot need root."
[ ! -e "$1" ] || fail "$1 exists. Name a new folder."
system=$(realpath -m "$1")
who=$2
shift 2

command -v debootstrap >/dev/null || { apt-get update && apt-get install -y debootstrap; }
packages=()
[ "$who" = root ] || packages=(--include=python3,python3-venv,ca-certificates)
debootstrap --variant=minbase "${packages[@]}" trixie "$system" >/dev/null

home=/home/trainer
mkdir -p "$system$home/ringdance"
git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" --null --ignore-failed-read -T - -c | tar -C "$system$home/ringdance" -x
become=()
if [ "$who" = user ]; then
  chroot "$system" useradd --home-dir "$home" trainer
  chroot "$system" chown -R trainer: "$home"
  become=(--userspec=trainer:trainer)
fi

# It reaches the package indexes as this machine does.
cp /etc/hosts "$system/etc/hosts"
cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$system/etc/host-certificates.crt"
variables=("HOME=$home" PATH=/usr/sbin:/usr/bin LANG=C.UTF-8)
variables+=({SSL_CERT_FILE,PIP_CERT}=/etc/host-certificates.crt)
for name in PIP_INDEX_URL PIP_DEFAULT_TIMEOUT http_proxy https_proxy no_proxy; do
  [ -z "${!name:-}" ] || variables+=("$name=${!name}")
done

# The mounts end with their namespace, so the folder is safe to delete afterwards.
exec unshare --mount bash -ec '
  for folder in dev proc sys; do mount --rbind "/$folder" "$0/$folder"; done
  exec chroot "$@"' \
  "$system" "${become[@]}" "$system" env -i -C "$home/ringdance" "${variables[@]}" "$@"
