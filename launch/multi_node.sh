#!/usr/bin/env bash
# Trains on the nodes of a hostfile, which share this folder and this Python.
# Run it once, and pdsh starts every node. Or, without ssh, run it on each node with NODE_RANK set.
# Optional: ENV_FILE, MASTER_ADDR (the first host), MASTER_PORT (29500), SSH_PORT, PYTHON.
set -eo pipefail
source "$(dirname "$0")/common.sh"
(($# >= 2)) || fail "usage: $0 HOSTFILE CONFIG [key=value ...] [--dry-run], or SCRIPT.py for CONFIG"
hostfile=$1
shift
[[ $hostfile == /* ]] || hostfile=$PWD/$hostfile
# Without the file, the runner would only warn and train on this node alone.
[[ -f $hostfile ]] || fail "There is no hostfile $hostfile"

# Lines of `HOST SLOTS`, from the file as editors save it.
hosts= number=0
declare -A line_of
while read -r line; do
  number=$((number + 1))
  line=${line%%#*}
  [[ $line =~ [^[:space:]] ]] || continue
  [[ $line =~ ^[[:space:]]*([^[:space:]]+)[[:space:]]+slots[[:space:]]*=[[:space:]]*0*([1-9][0-9]*)([[:space:]]|$) ]] ||
    fail "$hostfile:$number: expected HOST slots=N, where N is the host's number of GPUs."
  host=${BASH_REMATCH[1]}
  [[ -z ${line_of[$host]:-} ]] || fail "$hostfile:$number: $host is on line ${line_of[$host]} too."
  line_of[$host]=$number
  hosts+=${hosts:+$'\n'}"$host ${BASH_REMATCH[2]}"
done < <(lines_of "$hostfile")
[[ -n $hosts ]] || fail "$hostfile names no host."
# The runner gives ranks to GPUs as if all nodes were alike.
(($(cut -d' ' -f2 <<<"$hosts" | sort -u | wc -l) == 1)) || fail "$hostfile: slots must be equal."

program=("$@")
if [[ $1 != *.py ]]; then
  program=(-m mpcl train "$@")
  # Find a bad config, or one that does not fit the hostfile, before any node is started.
  layout=$("$python" "${program[@]}" --dry-run)
  ranks=$(awk '$1 == "ranks" { print $2; exit }' <<<"$layout")
  slots=$(awk '{ sum += $2 } END { print sum }' <<<"$hosts")
  ((slots == ranks)) || fail "$hostfile has $slots slots, but engine.ranks is $ranks."
  for argument; do
    [[ $argument != --dry-run ]] || exec printf '%s\n' "$layout"
  done
fi

# The runner reads a clean copy, which has no name and so is never left behind.
clean=$(mktemp)
sed 's/ / slots=/' <<<"$hosts" >"$clean"
exec 3<"$clean"
rm "$clean"
runner=(
  "$python" -m deepspeed.launcher.runner --hostfile=/dev/fd/3 --no_python --no_local_rank
  --master_addr="${MASTER_ADDR:-${hosts%% *}}" --master_port="${MASTER_PORT:-29500}"
)
# The runner would replace a scheduler's choice of GPUs with the first few.
if [[ -n ${NODE_RANK:-} && -v CUDA_VISIBLE_DEVICES ]]; then
  variables=("CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" "${variables[@]}")
fi
rank=(env --chdir="$PWD" "${variables[@]}" "$python" -u "${program[@]}")

if [[ -n ${NODE_RANK:-} ]]; then
  exec "${runner[@]}" --no_ssh --node_rank="$NODE_RANK" "${rank[@]}"
fi

# Through pdsh, the runner pastes words into a shell command, and pdsh expands the % in them. So
# all but plain characters travel as $'\xNN', which the shell on the far side turns back.
escape() {
  local LC_ALL=C text=$1 i character
  printf "\$'"
  for ((i = 0; i < ${#text}; i++)); do
    character=${text:i:1}
    if [[ $character == [A-Za-z0-9_./=-] ]]; then
      printf %s "$character"
    else
      printf '\\x%02x' "'$character"
    fi
  done
  printf "'"
}
escaped=()
for word in "${rank[@]}"; do escaped+=("$(escape "$word")"); done
# The runner pastes its own Python's path and its working folder too.
[[ $python =~ ^[[:alnum:]_./@+-]+$ ]] || fail "pdsh cannot start '$python': move it, or use NODE_RANK."
cd /
exec "${runner[@]}" --force_multi --no_ssh_check ${SSH_PORT:+--ssh_port="$SSH_PORT"} "${escaped[@]}"
