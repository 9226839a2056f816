#!/usr/bin/env bash
#SBATCH --job-name=mpcl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# From the checkout:  sbatch --gpus-per-node=8 launch/slurm.sbatch CONFIG [key=value ...]
# Five minutes before its time limit the job saves and requeues itself, and then resumes.
# Optional: LAUNCH_DIR (launch), RANKS_PER_NODE (a node's GPUs), and those of multi_node.sh.
set -euo pipefail

slots=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?ask sbatch for GPUs, or set RANKS_PER_NODE}}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/ slots=$slots/")
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Every node reads the hostfile, so it goes in the shared working folder.
hostfile=$PWD/.hostfile-$SLURM_JOB_ID
export MPCL_STOP_FILE=$PWD/.stop-$SLURM_JOB_ID
rm -f "$MPCL_STOP_FILE"
trap 'rm -f "$hostfile" "$MPCL_STOP_FILE"' EXIT
# By a file: the runner between Slurm and the ranks passes no warning on.
trap 'touch "$MPCL_STOP_FILE"' USR1
# SIGTERM reaches the ranks from Slurm itself, and they need time to save.
trap : TERM
printf '%s\n' "$hosts" >"$hostfile"

# SIGTERM ends the runner at once, and Slurm kills what a task leaves behind. So the task lasts as
# long as `cat`, which ends when the last rank has closed its output.
task='trap : TERM; NODE_RANK=$SLURM_NODEID "$@" | (trap "" TERM; exec cat)'
srun --kill-on-bad-exit bash -o pipefail -c "$task" node \
  "${LAUNCH_DIR:-launch}/multi_node.sh" "$hostfile" "$@" &
nodes=$!
# A signal ends a wait early.
while kill -0 "$nodes" 2>/dev/null; do wait "$nodes" || :; done
wait "$nodes" && status=0 || status=$?
if ((status == 143)) && [[ -e $MPCL_STOP_FILE ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
