#!/usr/bin/env bash
# Runs COMMAND beside a Slurm cluster of one node, to try job scripts. It needs root.
#
#   scripts/slurm/one-node.sh FOLDER COMMAND...
#
# The cluster keeps all its files in FOLDER. It has a loopback interface and processes of its own,
# so nothing else can reach it, and it ends with COMMAND. Exit code 77: it cannot run here.
set -euo pipefail

cannot() {
  printf 'error: %s\n' "$1" >&2
  exit 77
}

if [ "${1:-}" != --inside ]; then
  [ $# -ge 2 ] || cannot "A folder and a command are needed.
Use: $0 FOLDER COMMAND..."
  isolated=(unshare --net --uts --pid --fork --kill-child --mount-proc)
  { command -v ip && "${isolated[@]}" true; } >/dev/null 2>&1 || cannot "Namespaces cannot be made.
Run it as root, with iproute2 installed."
  if ! type slurmctld slurmd sbatch >/dev/null 2>&1; then
    packages="slurmctld slurmd slurm-client" # The parts of Debian's slurm-wlm.
    # shellcheck disable=SC2086
    { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      $packages; } >&2 || cannot "Slurm could not be installed.
Install $packages."
  fi
  exec "${isolated[@]}" "$0" --inside "$@"
fi

mkdir -p "$2/state" "$2/spool" "$2/tmp"
folder=$(realpath "$2")
shift 2
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, glibc resolves no IPv4 name for Slurm.

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=ringdance
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5 # A requeued job waits this long.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
TmpFS=$folder/tmp # In /tmp, what PMIx leaves of a job would fail the next cluster.
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(($(nproc) < 4 ? 4 : $(nproc)))
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
slurmctld -c
slurmd
for _ in $(seq 60); do
  if [ "$(sinfo --noheader --format %T)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
printf 'error: The node did not come up.\nSee %s/slurmd.log.\n' "$folder" >&2
exit 1
