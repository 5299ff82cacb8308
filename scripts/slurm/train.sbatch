#!/usr/bin/env bash
# Trains under Slurm without ssh, saves before the time limit, and requeues itself until it is done.
#
#   source .venv/bin/activate
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 4:00:00 \
#     scripts/slurm/train.sbatch RUN_FOLDER [DATA] [FLAGS]
#
# In a job array, %a in an argument becomes the task's number, as it does in sbatch's --output:
#
#   sbatch --array 0-4 ... scripts/slurm/train.sbatch runs/seed-%a data --seed %a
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
job=${SLURM_JOB_ID:-}
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
  # One task's SLURM_JOB_ID is the array's own, and to requeue that would restart all tasks.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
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
  echo "Requeuing job $job."
  scontrol requeue "$job"
fi
exit "$code"
