"""`SeparateTowers` under Megatron, each tower in a layout and with microbatches of its own."""

import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

import mpcl
from mpcl.integrations.megatron import (
    clipping_together,
    global_batch_schedule,
    tower_groups,
)
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.engines.megatron import (
    Megatron,
    dense_optimizer,
    dense_update,
    groups_of_one,
    run_megatron,
    shard,
)
from tests.harness.ranks import from_every_rank
from tests.layouts.towers import failing
from tests.megatron.job import Setup
from tests.megatron.masks import DrawnMasks, GivenMasks
from tests.megatron.model import FEATURES, HIDDEN, Stage

BATCH, LENGTH, CLIP_NORM = 24, 4, 0.01
NAMES = ["image", "text"]


class OneTower(Stage):
    """Tower 0 gives the images, and tower 1 the texts, the scale and the bias."""

    def __init__(self, config, groups, masks, index):
        super().__init__(config, groups, masks, (LENGTH, LENGTH), blocks=False)
        self.index, self.width = index, self.widths[index]
        self.towers[1 - index].requires_grad_(False)
        if self.post_process:
            self.head.projections[1 - index].requires_grad_(False)
            self.head.logits.requires_grad_(index == 1)

    def forward(self, batch):
        x = batch["x"] if self.pre_process else self.received[0][..., : self.width]
        with self.masks.of(batch["number"], self.index, self.stage):
            x = self.towers[self.index](x)
        if not self.post_process:
            return torch.nn.functional.pad(x, (0, HIDDEN - self.width))
        *features, scale, bias = self.head(*[x if i == self.index else None for i in (0, 1)])
        if self.index == 0:
            return {"image_features": features[0]}
        return {"text_features": features[1], "logit_scale": scale, "logit_bias": bias}


def batches(index, step, rows, dtype=torch.float64):
    generator = torch.Generator().manual_seed(2 * step + index)
    x = torch.randn(LENGTH, BATCH, FEATURES, generator=generator).to(dtype)
    return [{"number": (step, i), "x": part} for i, part in enumerate(x.split(rows, 1))]


class Job(Megatron):
    def __init__(self, layouts, rows, name, groups, dtype=torch.float64, keep="auto", **optimizer):
        self.index, self.groups, self.all_rows, self.dtype = NAMES.index(name), groups, rows, dtype
        config, self.masks = Setup(**layouts[name], dtype=dtype).transformer_config(), DrawnMasks()
        self.stage = OneTower(config, groups, self.masks, self.index)
        self.towers = mpcl.SeparateTowers(mpcl.SigLipLoss())
        super().__init__(
            config,
            self.stage.whole_names(),
            global_batch_schedule(self.towers, keep=keep),
            {"pg_collection": groups, "p2p_communicator": P2PCommunicator(groups.pp, config)},
        )
        is_sharded = optimizer.get("use_distributed_optimizer", False)
        self.model = [self.wrap(self.stage, groups, use_distributed_optimizer=is_sharded)]
        if dtype != torch.float64:
            options = optimizer | {"clip_grad": CLIP_NORM}
            self.start_optimizer(options, use_gloo_process_groups=False, pg_collection=groups)

    def forward_backward(self, **changes):
        rows, dp = self.all_rows[self.index], self.groups.dp
        count = BATCH // rows // dp.size()
        return self.run_schedule(
            batches(self.index, self.steps, rows, self.dtype)[count * dp.rank() :][:count],
            changes,
            forward_step_func=lambda data, model: (model(next(data)), lambda output: output),
            seq_length=LENGTH,
            micro_batch_size=rows,
        )

    def step(self):
        """The loss, and each parameter's gradient; or the norm and the updates."""
        results = self.forward_backward()
        found = {"loss": results[0]["loss"][0]} if results else {}
        if self.optimizer is None:
            return found | self.update()
        with clipping_together(self.optimizer, self.towers):
            return found | self.update() | {"norm": self.norm}

    def one_process(self, alone):
        reports = from_every_rank((self.groups.tp.rank(), 0, self.masks))
        config = Setup().transformer_config(split=False)
        towers = [OneTower(config, alone, GivenMasks(reports, 1, 1), index) for index in (0, 1)]
        learning = [x for tower in towers for x in tower.parameters() if x.requires_grad]
        optimizer = dense_optimizer(learning, self.optimizer)
        for step in itertools.count():
            arguments = {}
            for index, tower in enumerate(towers):
                outputs = [tower(x) for x in batches(index, step, self.all_rows[index])]
                name = f"{NAMES[index]}_features"
                arguments |= outputs[0] | {name: torch.cat([x[name] for x in outputs])}
            value, own = reference.siglip_loss(**arguments), towers[self.index].named_parameters()
            yield dense_update(value, dict(own), optimizer, self.optimizer and CLIP_NORM)


@pytest.mark.parametrize(
    ("layouts", "rows"),
    [
        ({"image": {"tp": 2, "pp": 2}, "text": {"dp": 2}}, (4, 6)),
        ({"image": {"pp": 2, "dp": 2}, "text": {}}, (3, 8)),
    ],
    ids=["TP2×PP2 and DP2", "PP2×DP2 and one rank"],
)
def test_the_towers_train_as_one_model_and_share_faults_and_overflows(layouts, rows):
    def work(rank):
        name, groups = tower_groups(**layouts)
        alone = groups_of_one()
        seed = 1 + 1000 * NAMES.index(name) + 100 * groups.pp.rank() + 10 * groups.dp.rank()
        tensor_parallel.model_parallel_cuda_manual_seed(
            seed, tp_rank=groups.tp.rank(), ep_rank=0, etp_rank=0
        )
        config, stage = Setup(**layouts[name]).transformer_config(), groups.pp.rank()
        ends = stage == 0, stage == groups.pp.size() - 1
        options = {"share_embeddings_and_output_weights": True, "pg_collection": groups}
        captioner = GPTModel(config, get_gpt_layer_local_spec(), 8, LENGTH, *ends, **options)
        assert captioner.shared_embedding_or_output_weight().any()  # the first stage's has come

        last = dist.get_world_size() - 1
        for dtype, tolerance, options in (
            (torch.float64, 1e-10, {"keep": 0}),
            (torch.float64, 1e-10, {}),
            # Megatron's optimizer has no float64, and an update is a small difference of weights.
            (torch.float32, 2e-3, {"use_distributed_optimizer": name == "image"}),
        ):
            job = Job(layouts, rows, name, groups, dtype, **options)
            found = [job.step() for _ in range(2)]
            with torch.random.fork_rng([]):
                for actual, expected in zip(found, job.one_process(alone), strict=False):
                    for what, x in actual.items():
                        whole = shard(job.parameters.get(what), expected[what], groups.tp)
                        limit = tolerance if what in job.parameters else min(tolerance, 1e-5)
                        assert_equal(torch.as_tensor(x).reshape(whole.shape), whole, limit, what)

        job = Job(layouts, rows, name, groups, keep=0)
        job.model[0].eval()
        evaluated = job.forward_backward(forward_only=True)
        for x, y in zip(evaluated, job.forward_backward(), strict=True):
            assert_equal(x["loss"], y["loss"], 1e-12)
        for fails, call in ((name == "image" and not groups.pp.rank(), 0), (rank == last, 3)):
            with failing(job.stage, call, fails), pytest.raises(OSError, match="planted"):
                job.forward_backward()
        with pytest.raises(StopIteration):
            job.forward_backward(data_iterator=iter([]))
        with pytest.raises(ValueError, match="ended early"):
            job.forward_backward(**{"data_iterator": iter([])} if name == "text" else {})

        job = Job(layouts, rows, name, groups, torch.float16, initial_loss_scale=64, hysteresis=1)
        weight = next(iter(job.parameters.values()))
        for culprit in (0, last, None):
            factor = torch.inf if rank == culprit else 1
            with weight.register_hook(lambda x, factor=factor: x * factor):
                job.forward_backward()
            with clipping_together(job.optimizer, job.towers):
                assert job.optimizer.step()[0] == (culprit is None)
        assert job.optimizer.get_loss_scale() == 16

    run_megatron(sum(Setup(**x).ranks for x in layouts.values()), work)
