"""`mpcl check` passes on sound ranks, and fails on each fault that is planted in them."""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist
from megatron.core.parallel_state import RankGenerator

from mpcl.comm import exchange, ring, wire
from mpcl.tools.check import data_parallel_ranks
from mpcl.tools.cli import main
from tests.commands import run_block
from tests.harness.ranks import rank_outcomes, run_ranks
from tests.tools.torch_alone import python_with_torch_alone

SMALL = ["check", "--payload", "1"]


def check(world_size, *arguments, plant=lambda rank: None):
    """Every rank's exit status, and rank 0's table."""

    def run(rank):
        plant(rank)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return main([*SMALL, *arguments]), output.getvalue()

    codes, outputs = zip(*run_ranks(world_size, run), strict=True)
    assert not any(outputs[1:])
    return codes, outputs[0]


def failures(table):
    """{(group, check): the ranks}"""
    rows = re.findall(r"^(\S+) +(.+?)  .*FAILED on (.*)$", table, re.MULTILINE)
    return {(group, name): ranks for group, name, ranks in rows}


def tamper_with_hops(change):
    """Calls `change(peers, tensor)` on what a point-to-point message has delivered."""
    start_hop = wire.start_hop

    def faulty_hop(peers, sends, receives):
        pending = start_hop(peers, sends, receives)
        pending.wait()
        for tensor, _ in receives:
            if tensor.numel() and tensor.is_floating_point():
                change(peers, tensor)
        return pending

    wire.start_hop = faulty_hop


def test_sound_ranks_pass_on_the_world_and_on_their_groups():
    codes, table = check(6, "--tp", "2")
    assert codes == (0,) * 6 and "All 72 checks passed" in table
    assert "2 data-parallel groups of 3 rank(s), such as [0, 2, 4]" in table
    assert re.search(r"^data-parallel +exchange bidir +0 +0 +\d+\.\d\d  ok$", table, re.MULTILINE)


def test_a_ring_that_loses_gradients_fails():
    def plant(rank):
        if rank == 2:
            ring._Buffers.add_arrived_grad = lambda *_: None

    codes, table = check(3, plant=plant)
    failed = {name for _, name in failures(table)}
    assert codes == (1, 1, 1) and "14 of 36 checks FAILED" in table
    assert all("ring" in name or " bidir" in name for name in failed)


def test_a_gather_that_keeps_only_its_own_gradient_fails():
    def plant(rank):
        exchange.reduce_scatter_rows = lambda peers, rows, counts: rows[counts.span(peers.rank)]

    codes, table = check(2, plant=plant)
    failed = {name for _, name in failures(table)}
    assert codes == (1, 1)
    assert {"exchange gather", "CLIP gather float32", "retrieval gather bfloat16"} <= failed
    assert "exchange ring" not in failed


def test_two_directions_that_cross_in_a_ring_of_two_fail():
    def plant(rank):
        start_hop = wire.start_hop

        def crossed(peers, sends, receives):
            same_size = len(sends) == 2 and sends[0][0].shape == sends[1][0].shape
            return start_hop(peers, sends[::-1] if same_size else sends, receives)

        wire.start_hop = crossed

    codes, table = check(2, plant=plant)
    assert codes == (1, 1) and ("world", "neighbour_exchange_bidir") in failures(table)


@pytest.mark.parametrize("damage", [1.0, pytest.param(float("nan"), marks=pytest.mark.slow)])
def test_one_wrong_element_on_one_link_of_one_group_is_traced(damage):
    def corrupt(peers, tensor):
        if peers.size == 2 and dist.get_rank() == 3:
            tensor.view(-1)[-1] += damage

    codes, table = check(4, "--pp", "2", plant=lambda rank: tamper_with_hops(corrupt))
    failed = failures(table)
    assert codes == (1,) * 4 and {group for group, _ in failed} == {"data-parallel"}
    assert failed["data-parallel", "neighbour_exchange"] == "rank 3"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda *_: time.sleep(60), "did not finish in 3 s"),
        (mock.Mock(side_effect=[ZeroDivisionError, None]), "raised ZeroDivisionError"),
    ],
    ids=["hang", "error"],
)
def test_a_rank_that_hangs_or_raises_is_named(capfd, fault, message):
    def run(rank):
        if rank == 1:
            tamper_with_hops(fault)
        # A longer wait on rank 0, or its exit could end the hang first.
        sys.exit(main([*SMALL, "--timeout", "3" if rank else "20"]))

    outcomes = rank_outcomes(2, run, timeout=40)
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]
    assert all(outcome.error is None or "SystemExit: 1" in outcome.error for outcome in outcomes)
    where = f"rank 1 ({socket.gethostname()}): neighbour_exchange on the world group"
    assert f"{where} {message}" in capfd.readouterr().err


def test_asking_for_gpus_that_are_not_there_fails(capfd):
    def hide_gpus(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    assert check(2, "--device", "cuda", plant=hide_gpus)[0] == (1, 1)
    assert "needs its own GPU, but this node shows 0" in capfd.readouterr().err


@pytest.mark.parametrize(("tp", "dp", "pp"), [(1, 4, 1), (2, 3, 1), (1, 2, 3), (2, 3, 4)])
def test_the_groups_are_megatrons(tp, dp, pp):
    megatron = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=1, order="tp-cp-ep-dp-pp")
    assert data_parallel_ranks(tp * dp * pp, tp, pp) == megatron.get_ranks("dp")


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (1, [], "needs two ranks or more"),
        (4, ["--tp", "3"], "must divide the 4 ranks"),
        (4, ["--pp", "0"], "a whole number from 1 up"),
    ],
)
def test_an_impossible_request_is_refused(monkeypatch, capsys, ranks, arguments, message):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun_with_torch_alone(tmp_path):
    python, environment = python_with_torch_alone(tmp_path)
    # torchrun starts its ranks with this program in place of Python.
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nexec "{python[0]}" -S "$@"\n')
    wrapper.chmod(0o755)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = subprocess.check_output(
        [*python, *torchrun, "--nproc-per-node", "2", "-m", "mpcl", "check"],
        env=environment | {"PYTHON_EXEC": str(wrapper)},
        text=True,
    )
    assert "All 36 checks passed" in output


@pytest.mark.slow
def test_under_the_deepspeed_runner(tmp_path):
    output = run_block("deepspeed --num_gpus 2 --hostfile= --module mpcl check --pp 2", tmp_path)
    assert "2 data-parallel groups of 1 rank(s)" in output and "All 36 checks passed" in output
