#!/usr/bin/env bash
# Trains on this node. `mpcl train` has the deepspeed runner start the config's engine.ranks, as
#   deepspeed --num_gpus RANKS --module mpcl train CONFIG [key=value ...]
# A script, such as those in examples/, runs on RANKS ranks: by default, one for each GPU.
set -eo pipefail
source "$(dirname "$0")/common.sh"
(($# >= 1)) || fail "usage: $0 CONFIG [key=value ...] [--dry-run], or $0 SCRIPT.py [ARGUMENT ...]"

for variable in "${variables[@]}"; do export "${variable?}"; done
if [[ $1 == *.py ]]; then
  # Given --num_gpus, the runner would replace the user's choice of GPUs with the first few.
  exec env ${RANKS:+-u CUDA_VISIBLE_DEVICES} "$python" -m deepspeed.launcher.runner --hostfile= \
    ${RANKS:+--num_gpus="$RANKS"} --master_port="${MASTER_PORT:-29500}" --no_python --no_local_rank \
    env ${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} "$python" -u "$@"
fi
exec "$python" -m mpcl train "$@"
