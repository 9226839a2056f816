"""`keep`, towers apart and `once` under Megatron, and what a step costs in handshakes."""

import warnings
from collections import Counter

import pytest
import torch

import mpcl
from mpcl.integrations.megatron import global_batch_schedule
from tests.harness.counts import counting_handshakes
from tests.layouts.table import CASES, ONCE_CASES, STEPS
from tests.megatron.job import OVERLAP, Job, Setup, assert_exact

CLIP = CASES[0]


class Counted(Job):
    def step(self, **changes):
        self.forwards = Counter()
        with counting_handshakes() as self.handshakes:
            return super().step(**changes)

    def forward_step(self, data_iterator, model):
        self.forwards["replays" if mpcl.is_replay() else "first"] += 1
        batch = next(data_iterator)
        return model(batch), lambda output: self.arguments(output, batch)

    def arguments(self, output, batch):
        return self.case.arguments(*output, batch["ids"]) | {"report": {"number": batch["number"]}}


class Apart(Counted):
    """Half of the microbatches run tower b, and then half run tower a. Replica 1 has fewer rows."""

    def batches(self, step, replica):
        half = self.setup.microbatches // 2
        batches = enumerate(super().batches(step, replica))
        return [x | {"skips": i // half, "rows": 2 - replica} for i, x in batches]

    def arguments(self, output, batch):
        a, b, ids = (x[: batch["rows"]] for x in (*output[:2], batch["ids"]))
        return self.case.of_towers(*((a, None) if batch["skips"] else (None, b)), *output[2:], ids)

    def dense(self, outputs, batches):
        def joined(tensors, skips):
            pairs = zip(tensors, batches, strict=True)
            return torch.cat([x[: batch["rows"]] for x, batch in pairs if batch["skips"] == skips])

        a, b, scales, biases = zip(*outputs, strict=True)
        ids = joined([batch["ids"] for batch in batches], 0)
        arguments = self.case.arguments(joined(a, 1), joined(b, 0), scales[0], biases[0], ids)
        return self.case.dense()(**arguments)


@pytest.mark.parametrize("virtual", [None, 2])
def test_once_and_towers_apart_with_ids_and_uneven_ranks(virtual):
    def work(cluster):
        for case, keep, once in (*zip(ONCE_CASES, (0, 1, 0), (2, 2, 2), strict=True), (CLIP, 3, 0)):
            job = Apart(cluster, case, global_batch_schedule(case.loss(), keep=keep, once=once))
            found = [job.step() for _ in range(STEPS)]
            parts = len(job.model)
            assert job.forwards == Counter(first=4 * parts, replays=(4 - once - keep) * parts)
            assert len(job.handshakes) <= 5 or case.inner
            job.check(found, job.dense)

    Setup(pp=2, dp=2, virtual=virtual, ddp=OVERLAP).run(work)


def test_each_stage_keeps_its_own_number_in_five_handshakes_and_reports_are_logged():
    def work(cluster):
        keep = "all" if cluster.is_last else 1
        job = Counted(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=keep))
        assert_exact(job)
        assert job.forwards == Counter(first=4, replays=0 if cluster.is_last else 3)
        assert len(job.handshakes) == 4 + cluster.is_last
        results = job.forward_backward()
        assert [x["number"].item() for x in results] == [11.5] * 4 * cluster.is_last

        job = Counted(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep="all"))
        job.config.fine_grained_activation_offloading, job.config.offload_modules = True, []
        with pytest.warns(RuntimeWarning, match="no graph can be kept with fine_grained"):
            job.step()
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            job.step()
        assert job.forwards == Counter(first=4, replays=4)

        # As on a new layer of Transformer Engine, whose backward would overwrite the gradient.
        job = Counted(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=1))
        job.stages[0].is_first_microbatch = True
        job.step()
        assert job.stages[0].is_first_microbatch is False

        with pytest.raises(ValueError, match="leaves none of the 4 microbatches"):
            Job(cluster, CLIP, global_batch_schedule(ONCE_CASES[0].loss(), once=4)).step()

    Setup(pp=2, dp=2).run(work)
