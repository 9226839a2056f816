"""Every fault ends in a clear error on every rank, and never in a hang."""

import os
import re
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mpcl
from mpcl.comm import wire
from tests.harness.batches import every_option, gradients, make_batch
from tests.harness.ranks import idle_until_done, rank_outcomes, run_ranks

X, IDS, TIMEOUT = torch.ones(4, 3), torch.arange(4), 3
SWAV = {
    "num_crops": 2,
    "crops_for_assign": [0],
    "temperature": 1,
    "epsilon": 1,
    "sinkhorn_iters": 1,
}


def clip(a=X, b=X, scale=1.0, ids=None, **options):
    return mpcl.ClipLoss(**options)(a, b, scale, text_ids=ids)


def retrieval(queries=X[:2], **arguments):
    return mpcl.RetrievalLoss()(queries, X, 1.0, **arguments)


def swav(scores=X, **options):
    return mpcl.swav_loss(scores, **SWAV | options)


def queued(**arguments):
    loss = mpcl.SwAVLoss(num_crops=2, queue_length=4)
    return loss(X, **{"embeddings": X, "prototypes": X[:3]} | arguments)


def albef(temperature=1.0, **options):
    return mpcl.image_text_contrastive_loss(X, X, temperature, **options)


# What ranks 0 and 2 call, what rank 1 passes instead, and what all must then read.
DISAGREEMENTS = [
    (clip, {"a": X[:, :2], "b": X[:, :2]}, "the width: 3 on ranks 0, 2; 2 on rank 1"),
    (clip, {"a": X.half(), "b": X.half()}, "the dtype: .* torch.float16 on rank 1"),
    (clip, {"label_smoothing": 0.1}, "label_smoothing: .* 0.1 on rank 1"),
    (clip, {"exchange": "ring"}, "exchange: auto on ranks 0, 2; ring on rank 1"),
    (clip, {"grad_reduction": "sum"}, "grad_reduction"),
    (clip, {"stats": True}, "stats"),
    (clip, {"ids": IDS}, "text_ids: absent on ranks 0, 2; present on rank 1"),
    (clip, {"scale": 1.5}, "logit_scale's value: 1 on ranks 0, 2; 1.5 on rank 1"),
    (retrieval, {"teacher_scores": X[:, 0]}, "teacher_scores: absent"),
    (swav, {"scores": X[:, :2]}, r"prototypes per head: \[3\] on ranks 0, 2"),
    (swav, {"queue_scores": X[None]}, "queue_scores: absent"),
    (
        lambda other=False: retrieval() if other else clip(),
        {"other": True},
        "RetrievalLoss on rank 1",
    ),
]
INVALID = [
    (clip, {"a": X[0]}, r"image_features must be a \[rows, width\] tensor.*shape \[3\]"),
    (clip, {"a": None}, "image_features must be .* got None"),
    (clip, {"b": X.long()}, "text_features must be .*torch.int64"),
    (clip, {"b": X[:3]}, "image_features has 4 rows and text_features has 3"),
    (clip, {"b": X[:, :2]}, "image_features has width 3 and text_features has 2"),
    (clip, {"b": X.to("meta")}, "text_features is on meta"),
    (clip, {"scale": X}, "logit_scale must be a number or a one-element tensor"),
    (clip, {"ids": IDS[:3]}, r"text_ids must be a torch.int64 tensor of shape \[4\]"),
    (clip, {"ids": IDS.float()}, "text_ids must be a torch.int64"),
    (albef, {"temperature": 0}, "temperature must be a non-zero number"),
    (albef, {"exchange": "tree"}, "exchange must be 'auto' or"),
    (retrieval, {"queries": X[:3]}, "4 passages do not make equal runs for 3 queries"),
    (retrieval, {"queries": X[:0]}, "4 passages do not make equal runs for 0 queries"),
    (retrieval, {"passage_counts": [4, 0]}, "passage_counts must each be at least 1"),
    (retrieval, {"passage_counts": torch.tensor([1, 2])}, "passage_counts .* add up to the 4"),
    (retrieval, {"passage_counts": [4]}, "passage_counts must be 2 integers"),
    (retrieval, {"passage_counts": [2.0, 2.0]}, "passage_counts must be 2 integers"),
    (swav, {"scores": X[:3]}, "scores is .* for each of the 2 crops"),
    (swav, {"crops_for_assign": [2]}, "crops_for_assign must list distinct crops from 0 to 1"),
    (swav, {"epsilon": 0}, "epsilon must be greater than 0"),
    (swav, {"queue_scores": X}, r"queue_scores must be .* \[1, queue rows, 3\]"),
    (queued, {"embeddings": None}, "a queue needs embeddings= and prototypes="),
    (queued, {"prototypes": X}, r"prototypes must have shape \[3, 3\]"),
]


def test_a_disagreement_or_an_invalid_argument_raises_everywhere_and_the_next_call_works():
    def work(rank):
        named = [(call, odd, f"on rank 1: {message}") for call, odd, message in INVALID]
        for call, odd, message in DISAGREEMENTS + named:
            with pytest.raises(mpcl.RankMismatchError, match=message):
                call(**odd if rank == 1 else {})
            make_batch("SigLipLoss", [1, 2, 3]).check(rank)

    run_ranks(3, work)


@pytest.mark.parametrize(("call", "arguments", "message"), INVALID)
def test_an_invalid_argument_on_one_process(call, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duplicates": "drop"}, "duplicates must be 'positive' or 'ignore'"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"timeout": float("nan")}, "timeout must be a finite number"),
        ({"group": "world"}, "must be 'local'"),
        ({"handshake": False, "on_nonfinite": "raise"}, "handshake=False excludes"),
        ({"handshake": False, "dump_dir": "dumps"}, "handshake=False excludes"),
    ],
)
def test_an_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        mpcl.ClipLoss(**options)


def test_a_value_checked_on_the_device_reaches_every_rank():
    def work(rank):
        # As for counts on a GPU, which are not read before the handshake.
        mpcl.losses.common.inputs.Inputs.check_values = lambda self, wrong, text: (
            self.deferred_checks.update({text: wrong})
        )
        with pytest.raises(mpcl.RankMismatchError, match="rank 1: passage_counts must each"):
            retrieval(passage_counts=[1, 1] if rank else None)
        assert retrieval(passage_counts=[1, 3] if rank else None).isfinite()

    run_ranks(2, work)


def test_a_call_from_outside_the_group():
    def work(rank):
        group = dist.new_group([0, 1])
        if rank == 2:
            with pytest.raises(ValueError, match="rank 2 is not a member of the group"):
                clip(group=group)
        else:
            make_batch("ClipLoss", [1, 2]).check(rank, group=group)

    run_ranks(3, work)


def assert_all_raised(outcomes, ranks, message):
    for rank in ranks:
        assert outcomes[rank].exit_code == 1, f"rank {rank} did not exit by itself"
        assert re.search(f"RankTimeoutError: .*{message}", outcomes[rank].error), outcomes[
            rank
        ].error


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_ranks_that_never_enter_the_loss_are_named(earlier_calls):
    def work(rank):
        for _ in range(earlier_calls):
            clip()
        dist.barrier()
        if rank < 2:  # a pipeline's first stage, or ranks whose data has run out
            idle_until_done([2, 3])
        else:
            clip(timeout=1)

    outcomes = rank_outcomes(4, work, timeout=30)
    assert_all_raised(
        outcomes, [2, 3], "ranks 0, 1 did not arrive at ClipLoss.*data-parallel group"
    )


def test_a_rank_whose_data_ends_early_is_named_at_once():
    def work(rank):
        for _ in range(1 if rank == 1 else 2):
            clip(timeout=60)

    assert_all_raised(rank_outcomes(3, work, timeout=10), [0, 2], "rank 1 did not arrive")


def test_a_group_that_timed_out_is_not_used_again():
    def work(rank):
        group = dist.new_group([0, 2])
        for message in ["rank 2 did not arrive", "broke in an earlier call"] if rank == 0 else ():
            with pytest.raises(mpcl.RankTimeoutError, match=message):
                clip(group=group, timeout=0.5)
        assert clip().isfinite()

    run_ranks(3, work)


@pytest.mark.parametrize("exchange", ["ring", "bidir"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, None], ids=["killed", "frozen"])
def test_a_rank_lost_in_the_middle_of_the_ring(exchange, fate):
    def work(rank):
        start_hop, hops = wire.start_hop, []

        def until_the_second_hop(*arguments):
            hops.append(None)
            if rank == 2 and len(hops) == 2:
                os.kill(os.getpid(), fate) if fate else idle_until_done([0, 1, 3])
                os._exit(0)
            return start_hop(*arguments)

        wire.start_hop = until_the_second_hop
        make_batch("SigLipLoss", [4] * 4).check(rank, exchange=exchange, timeout=TIMEOUT)

    outcomes = rank_outcomes(4, work, timeout=30)
    assert_all_raised(outcomes, [0, 1, 3], "lost contact .* restart the job")
    assert_all_raised(outcomes, [1, 3], r"exchange with ranks (\d, )*2")


@pytest.mark.parametrize("split", [[5], [2, 3, 0]], ids=["alone", "on three ranks"])
def test_a_non_finite_input_on_one_rank(split):
    values, culprit = (torch.nan, torch.inf, -torch.inf), len(split) // 2

    def work(rank):
        for turn, batch in enumerate(every_option(split)):
            names = [name for name, x in batch.arguments.items() if x.is_floating_point()]
            for name, bad in product(names, [values[turn % 3]] if culprit else values):
                arguments = batch.local(rank)
                if rank == culprit:
                    arguments[name].data.view(-1)[-1] = bad
                value = batch.call(arguments)
                for x in (value, *gradients(value, arguments).values()):
                    assert not x.isfinite().any(), f"{name} of {batch}"
                with pytest.raises(
                    mpcl.NonFiniteError, match=f"NaN or infinity in {name}" + " on rank 1" * culprit
                ):
                    batch.call(arguments, on_nonfinite="raise")
            batch.check(rank)

    run_ranks(len(split), work)


def test_each_rank_dumps_its_inputs_and_keeps_earlier_dumps(tmp_path):
    folder = tmp_path / "a 'new' $folder"

    def work(rank):
        swav(dump_dir=folder)
        assert not folder.exists()
        dist.barrier()
        with pytest.warns(RuntimeWarning, match="scores on rank 0.*saved its inputs"):
            swav(X / rank, dump_dir=folder)
        with pytest.raises(mpcl.NonFiniteError, match="saved its inputs"):
            swav(X / rank, dump_dir=folder, on_nonfinite="raise")
        with pytest.warns(RuntimeWarning, match="overflowed"):
            clip(1e30 * X, 1e30 * X, ids=IDS, dump_dir=folder)

    run_ranks(2, work)
    assert len(list(folder.iterdir())) == 6
    dump = torch.load(folder / "swav_loss-rank1-1.pt")
    assert torch.equal(dump["scores"], X) and dump["assignments"].shape == (1, 2, 3)
    assert torch.equal(torch.load(folder / "ClipLoss-rank0-0.pt")["text_ids"], IDS)


@pytest.mark.parametrize("fault", ["Not a directory", "No space left"])
def test_a_dump_that_one_rank_cannot_write(tmp_path, fault):
    (tmp_path / "file").touch()
    (tmp_path / "ClipLoss-rank1-0.partial").symlink_to(Path("/dev/full"))

    def work(rank):
        folder = tmp_path / "file" / "dumps" if rank and fault == "Not a directory" else tmp_path
        with pytest.raises(OSError, match=f"image_features.*rank 1: .*{fault}.*writable folder"):
            clip(X / 0, dump_dir=folder)
        assert clip().isfinite()

    run_ranks(2, work)
    assert not list(tmp_path.glob("*rank1*.pt"))
