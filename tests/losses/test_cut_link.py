"""Two ranks in their own network namespaces, and the cable between them pulled."""

import os
import shutil
import subprocess
import sys

import pytest

TIMEOUT = 4
RANK = f"""
import subprocess, sys, torch, torch.distributed as dist, mpcl
from pathlib import Path

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", init_method="tcp://192.0.2.1:29500", rank=rank, world_size=2)
loss, x = mpcl.SigLipLoss(timeout={TIMEOUT}), torch.ones(8, 4, requires_grad=True)
for step in range(1000):
    if step == 3 and rank == 1:
        subprocess.run(["ip", "link", "set", "cable1", "down"], check=True)
        (folder / "cut").touch()
    loss(x, x, 1.0, 0.0)
"""
# It runs in new network, mount and PID namespaces, so that nothing outlives it.
NODES = """
mount -t tmpfs none /run
for rank in 0 1; do ip netns add node$rank; done
ip link add cable0 netns node0 type veth peer name cable1 netns node1
for rank in 0 1; do
  ip -n node$rank address add 192.0.2.$((rank + 1))/24 dev cable$rank
  ip -n node$rank link set lo up
  ip -n node$rank link set cable$rank up
done
for rank in 0 1; do
  export GLOO_SOCKET_IFNAME=cable$rank
  ip netns exec node$rank "$1" "$2/rank.py" $rank "$2" 2>"$2/log$rank" &
done
wait
touch "$2/ended"
"""
UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]


@pytest.mark.slow
def test_a_cut_link_ends_both_ranks_with_an_error(tmp_path):
    if not shutil.which("ip") or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        assert not os.environ.get("CI"), "CI must be able to make network namespaces"
        pytest.skip("needs iproute2 and the right to make network namespaces")
    (tmp_path / "rank.py").write_text(RANK)
    subprocess.run(
        [*UNSHARE, "bash", "-ec", NODES, "-", sys.executable, tmp_path], timeout=60, check=True
    )
    cut, ended = ((tmp_path / name).stat().st_mtime for name in ("cut", "ended"))
    logs = [(tmp_path / f"log{rank}").read_text() for rank in (0, 1)]
    assert "RankTimeoutError" in logs[0] and "rank 1" in logs[0].splitlines()[-1], logs[0]
    assert "RankTimeoutError: rank 1 lost contact" in logs[1], logs[1]
    assert ended - cut < TIMEOUT + 10
