#!/usr/bin/env bash
# Trains under Slurm without ssh, saves before the time limit, and requeues itself until it is done.
#
#   source .venv/bin/activate
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 4:00:00 \
#     scripts/slurm/train.sbatch RUN_FOLDER [DATA] [FLAGS]
#
# RINGDANCE_MPI names another plugin than pmix, from `srun --mpi=list`.
#SBATCH --job-name=ringdance
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if [ $# -eq 0 ] || [[ $1 == -* ]]; then
  printf 'error: No folder for the run is named.\nUse: sbatch train.sbatch RUN_FOLDER [DATA] [FLAGS]\n' >&2
  exit 2
fi
out=$1
shift
began=$(mktemp)
trap 'rm -f "$began"' EXIT

# From 22.05 on, srun does not inherit --cpus-per-task. The trainer asks Slurm for the end time.
srun --mpi="${RINGDANCE_MPI:-pmix}" --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  ringdance-horovod "$@" --out "$out" --auto-resume
code=$?

# An older summary would requeue a job that cannot start, for ever.
if [ "$out/summary.json" -nt "$began" ] && grep -q '"status": "interrupted"' "$out/summary.json"; then
  echo "Requeuing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
