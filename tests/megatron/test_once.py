"""`once` with terms of a microbatch_loss, and with a tower on only some of the stages."""

from collections import Counter

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from torch import nn

import mpcl
from mpcl.integrations.megatron import global_batch_schedule, runs_tower
from mpcl.losses import reference
from mpcl.step import Step, patched
from tests.harness.compare import assert_equal
from tests.layouts.table import ONCE_CASES
from tests.megatron.job import OVERLAP, Job, Setup, whole_batch
from tests.megatron.model import HIDDEN

SIGLIP = ONCE_CASES[0]


def terms(output, batch, announces=False):
    """One of each tower. The first's count differs between microbatches."""
    a, b, real = *output[:2], batch["mask"]
    caption = (a[:, :1] * batch["b"][..., 0].T * real).square().sum()
    is_given = runs_tower(0) or announces
    return {
        "caption": (caption if runs_tower(0) else None, real.sum()) if is_given else None,
        "spread": (b[:, 0].exp().sum(), len(b)) if runs_tower(1) else None,
    }


def dense(outputs, batches):
    value = SIGLIP.dense()(**whole_batch(SIGLIP, outputs, batches))
    each = list(map(terms, outputs, batches))
    for name in each[0]:
        sums, counts = zip(*(x[name] for x in each), strict=True)
        value = value + sum(sums) / sum(counts)
    return value


class Split(Job):
    announces = one_at_a_time = False

    def __init__(self, cluster, keep=0, **attributes):
        schedule = global_batch_schedule(SIGLIP.loss(), keep=keep, once="split")
        super().__init__(cluster, SIGLIP, schedule)
        vars(self).update(attributes)
        for stage in self.stages:
            stage.register_buffer("seen", torch.zeros(2))

    def step(self):
        self.forwards = Counter()
        rewind = Step.rewind

        def forgetting_masks(step):
            self.masks.clear()
            rewind(step)

        with patched(Step, "rewind", forgetting_masks):
            return super().step()

    def forward_step(self, data_iterator, model):
        running = [index for index in (0, 1) if runs_tower(index)][: 2 - self.one_at_a_time]
        self.forwards[*running] += 1
        model.module.seen[running] += 1
        batch = next(data_iterator) | {"skips": None if running[1:] else 1 - running[0]}

        def arguments(output):
            features = [x if index in running else None for index, x in enumerate(output[:2])]
            given = SIGLIP.of_towers(*features, *output[2:], batch["ids"])
            return given | {"microbatch_loss": terms(output, batch, self.announces)}

        output = model(batch)
        for index in {0, 1} - {*running}:  # or the other turn's masks would not be noted
            if not self.masks.get(place := (batch["number"], index, model.module.stage)):
                del self.masks[place]
        return output, arguments

    def train(self, steps=2):
        found = [self.step() for _ in range(steps)]
        for stage in self.stages:
            assert stage.seen.tolist() == [4 * steps] * 2
        self.check(found, dense)
        return {key: count / len(self.model) for key, count in self.forwards.items()}


@pytest.mark.parametrize("virtual", [None, 2])
def test_a_term_on_the_first_towers_turn_is_exact_whether_or_not_it_is_announced(virtual):
    def work(cluster):
        job = Split(cluster, announces=True)
        assert job.train() == {(0,): 4, (1,): 8}
        for results in job.forward_backward():
            assert results.keys() == {"loss", "caption", "spread"}
        assert Split(cluster).train() == {(0, 1): 8}
        assert Split(cluster, keep=1, one_at_a_time=True).train() == {(0,): 8, (1,): 7}

    Setup(pp=2, dp=2, virtual=virtual, ddp=OVERLAP).run(work)


class Uneven(nn.Module):
    """Four layers of the first tower on stage 0. Stage 1 has two more, and two of the second."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config, stages):
        super().__init__()
        self.config, self.stages, self.pre_process = config, stages, 0 in stages
        torch.manual_seed(0)
        layers = [nn.Linear(HIDDEN, HIDDEN, dtype=torch.float64) for _ in range(8)]
        parts = {"first": layers[:4], "last": layers[4:6], "second": layers[6:]}
        for name, stage in zip(parts, (0, 1, 1), strict=True):
            if stage in stages:
                setattr(self, name, nn.Sequential(*parts[name]))

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, a, b):
        if 0 in self.stages:
            # On the second tower's turn it has nothing to send, and the next stage ignores that.
            self.received = torch.zeros_like(b) if a is None else self.first(a)
        if 1 not in self.stages:
            return self.received
        return {
            "image_features": None if a is None else self.last(self.received)[0],
            "text_features": None if b is None else self.second(b)[0],
            "logit_scale": 3.0,
            "logit_bias": -1.0,
        }


def test_a_tower_on_the_last_stage_alone_neither_hangs_nor_stays_apart():
    def train(cluster, once, one_at_a_time=False):
        def forward_step(data, model):
            a, b = next(data)
            runs = runs_tower(0), runs_tower(1) and not (one_at_a_time and runs_tower(0))
            turns.append(runs)
            return model(a if runs[0] else None, b if runs[1] else None), lambda output: output

        config = cluster.setup.transformer_config()
        stage, twin = Uneven(config, [cluster.groups.pp.rank()]), Uneven(config, [0, 1])
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), stage)
        schedule, history = global_batch_schedule(mpcl.SigLipLoss(), keep=0, once=once), []
        for _ in range(3):
            pairs, turns = torch.randn(4, 2, 1, 2, HIDDEN, dtype=torch.float64), []
            model.zero_grad_buffer()
            schedule(
                forward_step_func=forward_step,
                data_iterator=iter(pairs),
                model=model,
                num_microbatches=4,
                seq_length=1,
                micro_batch_size=2,
            )
            twin.zero_grad()
            reference.siglip_loss(**twin(*pairs.movedim(0, 2).flatten(2, 3))).backward()
            for name, x in stage.named_parameters():
                assert_equal(x.main_grad, twin.get_parameter(name).grad, 1e-10, name)
            history.append(turns)
        return history

    def work(cluster):
        split, without = train(cluster, "split"), train(cluster, 0)
        assert (True, True) not in split[0] and split[1:] == without[1:]
        assert train(cluster, "split", one_at_a_time=True)[2] == split[0]

    Setup(pp=2).run(work)
