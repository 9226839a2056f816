"""`SeparateTowers` under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.engines.base import whole
from tests.harness.engines.pytorch import sharded
from tests.harness.ranks import run_ranks
from tests.layouts.towers import failing
from tests.step.separate import CLIP_NORM, LR, Job, images, texts

# Three ranks of images, one of which has no rows, and two of texts.
SPLITS = [[[2, 1, 1], [0], [3]], [[2], [1, 4]]]


def ddp(job):
    return DistributedDataParallel(job.tower, process_group=job.group())


def fsdp2(job):
    return sharded(job.tower, (), DeviceMesh.from_group(job.group(), "cpu"))


def unwrapped(job):
    job.group()
    return job.tower


def train(job, loss, wrappers=(ddp, fsdp2), **options):
    towers, model = mpcl.SeparateTowers(loss), wrappers[job.index](job)
    parameters = list(job.tower.parameters())

    def take_step(chunks):
        model.zero_grad()
        value = mpcl.cached_backward(model, towers, chunks, **options)
        own = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        nn.utils.clip_grads_with_norm_(parameters, CLIP_NORM, towers.total_norm(own))
        torch.optim.SGD(parameters, LR).step()
        return value, towers.stats

    job.check(take_step, lambda: whole(dict(job.tower.named_parameters())), 1e-10)


def test_towers_under_their_own_engines_train_as_one_model():
    def with_terms(gives, name, skips):
        def terms(x, rows):
            counted = rows % skips > 0
            return dict.fromkeys([name, "of both"], (x[counted].square().sum(), counted.sum()))

        return lambda x, rows, s: gives(x, rows, s) | {"microbatch_loss": terms(x, rows)}

    def queries(x, rows, scale):
        return {"queries": x, "query_ids": rows % 5}

    def passages(x, rows, scale):
        counts = rows % 3 + 1
        run = x.repeat_interleave(counts, 0)
        place = torch.cat([rows[:0], *map(torch.arange, counts)])[:, None]
        return {"passages": run.roll(1, 1) * place + run, "logit_scale": scale} | {
            "passage_counts": counts.tolist()
        }

    def own_loss(image_features, text_features, logit_scale):
        logits = logit_scale * image_features @ (text_features - text_features.mean(0)).T
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def work(rank):
        terms = with_terms(images, "masked", 2), with_terms(texts, "caption", 3)
        train(Job(SPLITS, terms), mpcl.ClipLoss(), keep=0)
        train(Job(SPLITS), mpcl.ClipLoss(exchange="ring"), (fsdp2, ddp))
        train(Job(SPLITS, terms, frozen=[1]), mpcl.ClipLoss(), (ddp, unwrapped), keep=1)
        train(Job(SPLITS, (queries, passages), reference.retrieval_loss), mpcl.RetrievalLoss())
        train(Job(SPLITS, dense=own_loss), mpcl.whole_batch(own_loss))

        three = (
            queries,
            lambda x, _, scale: {"passages": x, "logit_scale": 3},
            lambda x, *_: {"negatives": [x, x.square()]},
        )

        def dense(passages, negatives, **others):
            runs = torch.stack([passages, *negatives], 1).flatten(0, 1)
            return reference.retrieval_loss(passages=runs, **others)

        job = Job([[[3, 4]], [[1], [6]], [[2, 2], [3]]], three, dense)
        train(job, mpcl.RetrievalLoss(), (unwrapped, ddp, fsdp2))

        # Outside a step, as in an evaluation.
        job, towers = (
            Job([[[4], [0], [3]], [[2], [5]]], terms),
            mpcl.SeparateTowers(mpcl.ClipLoss()),
        )
        model, twin = ddp(job), job.twins[job.index]
        value = towers(**model(*job.chunks()[0]), report={"rank": rank})
        value.backward()
        expected, _, norm = job.one_process(0)
        assert_equal(value, expected, 1e-10)
        assert towers.stats["rank"] == 2
        found = job.tower.layers[0].weight.grad * CLIP_NORM / (norm + 1e-6)
        assert_equal(found, twin.layers[0].weight.grad, 1e-10)

        # Equal rows are those of tensor-parallel peers, unless the ranks have ever differed.
        job, towers = Job(SPLITS), mpcl.SeparateTowers(mpcl.RetrievalLoss())
        x = job.inputs(0, 0)[0][:6].double()
        own = {"queries": x[:3], "logit_scale": 2} if rank < 3 else {"passages": x[3:]}
        assert_equal(towers(**own), reference.retrieval_loss(x[:3], x[3:], 2), 1e-10)
        towers(**own if rank < 3 else {"passages": rank * x[3:]})
        assert_equal(towers(**own), reference.retrieval_loss(x[:3], x[3:].repeat(2, 1), 2), 1e-10)

    run_ranks(5, work)


def test_a_fault_or_an_overflow_in_one_tower_reaches_the_other():
    splits = [[[2, 2], [3]], [[3, 4]]]

    def refused(kind, message, job=None, wrap=ddp, chunks=None, loss=None, **options):
        job = job or Job(splits)
        model, towers = wrap(job), mpcl.SeparateTowers(loss or mpcl.ClipLoss())
        with pytest.raises(kind, match=message):
            mpcl.cached_backward(model, towers, chunks or job.chunks(), **options)

    def work(rank):
        for culprit, call in ((0, 0), (2, 1), (0, 2), (2, 3)):  # in either pass
            job = Job(splits)
            with failing(job.tower.layers, call, here=rank == culprit):
                refused(OSError, "planted", job, keep=0)
        mismatch = mpcl.RankMismatchError
        job = Job(splits)
        refused(mismatch, "7 rows of image_features and 3", job, chunks=job.chunks()[: 3 - rank])
        both = images, lambda x, _, scale: {"text_features": x, "logit_scale": scale}
        refused(mismatch, "logit_scale comes from ranks 0, 1 and from rank 2", Job(splits, both))
        refused(mismatch, "Wrap each tower over a group", wrap=unwrapped)
        refused(mismatch, "Wrap each tower", wrap=lambda x: DistributedDataParallel(x.tower))
        refused(ValueError, "returns a dict", Job(splits, (images, lambda x, *_: (x,))))
        refused(ValueError, "has no logit_bias", loss=mpcl.SigLipLoss())
        refused(ValueError, "needs a gradient", Job(splits, frozen=[0, 1]), unwrapped)
        refused(ValueError, "`once`", once=job.chunks() if rank == 2 else ())
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=rank == 2)
        refused(mismatch, "one tower has a loss scaler", scaler=scaler)

        job, towers = Job(splits), mpcl.SeparateTowers(mpcl.ClipLoss())
        model, optimizer = ddp(job), torch.optim.SGD(job.tower.parameters(), LR)
        scaler, weight = torch.amp.GradScaler("cpu", 4.0**job.index), job.tower.layers[0].weight
        for overflows in (0, 1, None):
            before = weight.detach().clone()
            optimizer.zero_grad()
            spoils = job.index == overflows
            with weight.register_hook(lambda x, spoils=spoils: x * torch.inf if spoils else x):
                mpcl.cached_backward(model, towers, job.chunks(), scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(weight, before) == (overflows is not None)
        assert scaler.get_scale() == 4.0**job.index / 4
        _, _, norm = job.one_process(0)
        expected = job.twins[job.index].layers[0].weight.grad * (norm + 1e-6) / CLIP_NORM
        assert_equal(weight.grad, expected, 1e-10)
        dist.barrier()

    run_ranks(3, work)


def test_a_loss_that_cannot_span_towers_is_refused():
    swav = mpcl.SwAVLoss(num_crops=2, crops_for_assign=[0])
    for loss, message in (
        (swav, "only one tower"),
        (mpcl.ClipLoss(group="local"), "Give it to SeparateTowers"),
        (reference.clip_loss, "whole_batch"),
        (mpcl.whole_batch(nn.Bilinear(2, 2, 1)), "has parameters"),
    ):
        with pytest.raises(ValueError, match=message):
            mpcl.SeparateTowers(loss)
