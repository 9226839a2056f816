#!/usr/bin/env bash
# Trains on this node. `mpcl train` has the deepspeed runner start the config's engine.ranks, as
#   deepspeed --num_gpus RANKS --module mpcl train CONFIG [key=value ...]
set -eo pipefail
source "$(dirname "$0")/common.sh"
(($# >= 1)) || fail "usage: $0 CONFIG [key=value ...] [--dry-run]"

for variable in "${variables[@]}"; do export "${variable?}"; done
exec "$python" -m mpcl train "$@"
