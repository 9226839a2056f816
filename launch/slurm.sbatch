#!/usr/bin/env bash
#SBATCH --job-name=mpcl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#
# From the checkout:  sbatch --gpus-per-node=8 launch/slurm.sbatch CONFIG [key=value ...]
# A requeued job resumes from its last checkpoint.
# Optional: LAUNCH_DIR (launch), RANKS_PER_NODE (a node's GPUs), and those of multi_node.sh.
set -euo pipefail

slots=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?ask sbatch for GPUs, or set RANKS_PER_NODE}}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/ slots=$slots/")
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Every node reads the hostfile, so it goes in the shared working folder.
hostfile=$PWD/.hostfile-$SLURM_JOB_ID
trap 'rm -f "$hostfile"' EXIT
printf '%s\n' "$hosts" >"$hostfile"

srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' node \
  "${LAUNCH_DIR:-launch}/multi_node.sh" "$hostfile" "$@"
