#!/usr/bin/env bash
# Runs a command on node-a of two nodes, which are network namespaces that reach only each other.
# usage: unshare --pid --fork --kill-child --mount-proc --net --uts two_nodes.sh SCRATCH COMMAND...
set -euo pipefail
scratch=$1
shift
# As the first process of its own PID namespace, nothing that this starts can outlive it, and
# nothing that it kills by name is anyone else's.
(($$ == 1))

mount -t tmpfs tmpfs /run
mkdir /run/sshd
printf '127.0.0.1 localhost\n10.77.0.1 node-a\n10.77.0.2 node-b\n' >"$scratch/hosts"
mount --bind "$scratch/hosts" /etc/hosts
hostname node-a

ip netns add node-b
ip link add link0 type veth peer name link0 netns node-b
ssh-keygen -q -t ed25519 -N '' -f "$scratch/key"
cat >"$scratch/start_node" <<END
ip address add "\$1/24" dev link0 && ip link set link0 up && ip link set lo up
/usr/sbin/sshd -f /dev/null -h '$scratch/key' -o AuthorizedKeysFile='$scratch/key.pub' -o StrictModes=no
END
bash "$scratch/start_node" 10.77.0.1
ip netns exec node-b bash "$scratch/start_node" 10.77.0.2

export PDSH_SSH_ARGS_APPEND="-F /dev/null -i $scratch/key -o BatchMode=yes \
-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error"
"$@"
exit
