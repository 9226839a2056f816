"""Models that skip branches, share layers, cache weights and keep state, in every engine."""

import copy
import gc
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.engines import ENGINES
from tests.harness.engines.pytorch import PyTorch, sharded
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.step.test_exact import assert_same_gradients
from tests.step.twin import check, joined_clip

each_engine = pytest.mark.parametrize("engine", ENGINES)
ROWS = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))
CHUNKS = [[(x,) for x in ROWS[:3]], [(x,) for x in ROWS[3:5]]]


def layers(*names):
    torch.manual_seed(0)
    return {name: nn.Linear(4, 4) for name in names} | {"scale": nn.Parameter(torch.tensor([0.7]))}


def branching():
    def forward(self, x, branches):
        a = x
        for name in branches.split():
            a = getattr(self, name)(a).tanh()
        return a, self.text(x).tanh(), self.scale.exp()

    model = Function(forward, **layers("image", "audio", "text", "pooler", "frozen"))
    model.frozen.requires_grad_(False)
    return model


def taking(*ranks):
    rows = iter(ROWS)
    return [[(next(rows), branches) for branches in own] for own in ranks]


BRANCHES = {
    "the last chunk misses a parameter": taking(["image", "frozen"], ["image", "frozen"]),
    "other modules in one turn": taking(["image", "audio"], ["audio", "image"]),
    "another order": taking(["image audio", ""], ["audio image", ""]),
    "a modality for each rank": taking(["image", "image", "image"], ["audio", "audio"]),
}


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "ZeRO 3"])
def test_each_chunk_and_rank_may_take_its_own_branch(engine):
    # FSDP2 needs the branches in one unit, which every rank gathers.
    wrap = partial(PyTorch, partial(sharded, units=())) if engine == "FSDP2" else ENGINES[engine]

    def work(rank):
        for chunks in BRANCHES.values():
            check(wrap, branching(), chunks)

    run_ranks(2, work, timeout=60)


@pytest.mark.parametrize("engine", sorted(ENGINES.keys() & {"FSDP2", "ZeRO 3"}))
def test_sharded_branches_must_be_taken_by_all_ranks_together(engine):
    def work(rank):
        check(ENGINES[engine], branching(), BRANCHES["the last chunk misses a parameter"])
        for name in ("other modules in one turn", "another order"):
            # From a second chunk on, ZeRO 3 raises an error of its own.
            chunks = [own[:1] if engine == "ZeRO 3" else own for own in BRANCHES[name]]
            with pytest.raises(mpcl.RankMismatchError, match="Order the microbatches alike"):
                check(ENGINES[engine], branching(), chunks)

    run_ranks(2, work, timeout=60)


@each_engine
def test_outputs_that_are_unused_or_bare_parameters(engine):
    def forward(self, x):
        return self.image(x).tanh(), self.text(x).tanh(), self.scale, self.pooler(x)

    def first_scale(a, b, scales, _):
        return mpcl.ClipLoss()(torch.cat(a), torch.cat(b), scales[0])

    def work(rank):
        wrap = ENGINES[engine]
        if engine == "FSDP2":
            wrap = partial(PyTorch, partial(sharded, reshard_after_forward=True))
        model = Function(forward, **layers("image", "text", "pooler"))
        check(wrap, model, CHUNKS, first_scale, lambda xs: joined_clip([x[:3] for x in xs]))

    run_ranks(2, work, timeout=60)


@pytest.mark.parametrize("stage", [name for name in ENGINES if name in ("ZeRO 1", "ZeRO 2")])
def test_a_bare_parameter_in_bfloat16_with_float32_sums(stage):
    def work(rank):
        wide = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        model = Function(lambda self, x: (self.image(x), x, self.scale), **layers("image"))
        # The model itself runs in bfloat16: the bound is 16 roundings.
        check(partial(ENGINES[stage], **wide), model.bfloat16(), CHUNKS, tolerance=16 * 2**-8)

    run_ranks(2, work)


def test_a_model_that_bypasses_its_ddp_or_is_passed_without_it():
    def around(model):
        return Function(lambda self, *chunk: self.ddp.module(*chunk), ddp=DDP(model))

    def work(rank):
        wrappers, chunks = [], taking(["image", "image"], ["image"])
        for wrap in (around, lambda model: wrappers.append(DDP(model)) or model):
            check(partial(PyTorch, wrap), branching(), chunks)

    run_ranks(2, work)


@each_engine
def test_a_shared_layer_under_checkpointing(engine):
    def run(reentrant):
        def forward(self, x):
            a = self.image(x)
            for _ in range(2):
                a = checkpoint(self.shared, a, use_reentrant=reentrant).tanh()
            return a, self.text(x), self.scale.exp()

        check(ENGINES[engine], Function(forward, **layers("image", "shared", "text")), CHUNKS)

    with_own_errors = ["DDP", "ZeRO 3"] + ["FSDP2"] * (torch.__version__ < "2.13")

    def work(rank):
        run(reentrant=False)
        if engine == "ZeRO 2":
            with pytest.raises(ValueError, match="use_reentrant=False"):
                run(reentrant=True)
        elif engine not in with_own_errors:
            run(reentrant=True)

    run_ranks(2, work, timeout=60)


def test_a_weight_that_was_cached_without_a_graph():
    model = Function(lambda self, x: (self.image(x), x, 2.0), **layers("image")).double()
    del model.scale
    parametrizations.weight_norm(model.image)
    expected = copy.deepcopy(model)
    reference.clip_loss(*expected(ROWS.double().flatten(0, 1))).backward()
    with parametrize.cached():
        mpcl.cached_backward(model, mpcl.ClipLoss(), ROWS.double())
    assert_same_gradients(model, expected)


def test_buffers_that_the_first_forward_makes():
    def forward(self, x):
        self.calls = torch.ones(()) if self.calls is None else self.calls + 1
        return self.norm(x) * self.calls, x, 2.0

    def build(norm):
        model = Function(forward, norm=norm)
        model.register_buffer("calls", None)
        return model

    for norm in (nn.BatchNorm1d(4), nn.LazyBatchNorm1d()):
        model, expected = build(norm), build(nn.BatchNorm1d(4))
        mpcl.cached_backward(model, mpcl.ClipLoss(), ROWS[:2])
        joined_clip([expected(x) for x in ROWS[:2]]).backward()
        assert_same_gradients(model, expected, 1e-5)
        assert model.calls == 2 and all(map(torch.equal, model.buffers(), expected.buffers()))


def test_pythons_and_numpys_generators_are_replayed():
    def forward(self, x):
        return self.image(x * np.random.rand()) * random.random(), x, self.scale

    def seeded(run):
        random.seed(0)
        np.random.seed(0)
        run()
        return random.random(), np.random.rand()

    model = Function(forward, **layers("image")).double()
    expected, rows = copy.deepcopy(model), ROWS.double()
    next_draws = seeded(lambda: joined_clip([expected(x) for x in rows]).backward())
    assert seeded(lambda: mpcl.cached_backward(model, mpcl.ClipLoss(), rows)) == next_draws
    assert_same_gradients(model, expected)


def test_autocast_inside_forward_on_a_transformer_in_eval():
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(x).mean(1).float(), x.mean(1), 2.0

    torch.manual_seed(0)
    model = Function(forward, layer=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    expected, chunks = copy.deepcopy(model), torch.randn(3, 4, 5, 16)
    value = mpcl.cached_backward(model, mpcl.ClipLoss(), chunks)
    assert_equal(value, joined_clip([expected(x) for x in chunks]), 1e-5)


@pytest.mark.parametrize("chunks", [128, 1024])
def test_many_chunks_in_bfloat16(chunks):
    def forward(self, x):
        return nn.functional.normalize(self.image(x)), nn.functional.normalize(x), self.scale * 8

    model = Function(forward, **layers("image")).bfloat16()
    expected, rows = copy.deepcopy(model).double(), torch.randn(2048, 4).bfloat16()
    reference.clip_loss(*expected(rows.double())).backward()
    mpcl.cached_backward(model, mpcl.ClipLoss(), rows.chunk(chunks))
    assert_same_gradients(model, expected, 2 * 2**-8)


def test_a_compiled_loss_is_an_mpcl_loss():
    model = Function(lambda self, x: (self.image(x), x, self.scale), **layers("image")).double()
    expected, rows = copy.deepcopy(model), ROWS.double()
    joined_clip([expected(x) for x in rows]).backward()
    mpcl.cached_backward(model, torch.compile(mpcl.ClipLoss(), backend="eager"), rows)
    assert_same_gradients(model, expected)


def test_running_out_of_memory_on_one_rank_lets_every_rank_retry():
    def forward(self, x):
        if dist.get_rank() == 1 and len(x) > 3:
            raise torch.OutOfMemoryError("planted")
        return self.image(x), x, self.scale

    def work(rank):
        engine = ENGINES["DDP"](Function(forward, **layers("image")))
        with pytest.raises(torch.OutOfMemoryError, match="planted"):
            engine.step(mpcl.ClipLoss(), ROWS.double().flatten(0, 1).split(9))
        assert engine.step(mpcl.ClipLoss(), ROWS.double())[0].isfinite()

    run_ranks(2, work)


def test_swavs_prototypes_are_held_once():
    def copies(chunks):
        def forward(self, x):
            storages = (
                y.untyped_storage()
                for y in gc.get_objects()
                if type(y) is torch.Tensor and y.shape == (37, 4)
            )
            most.append(len({storage.data_ptr() for storage in storages}))
            x, prototypes = x.flatten(0, 1), nn.functional.normalize(self.prototypes)
            return {"scores": x @ prototypes.T, "embeddings": x, "prototypes": prototypes}

        most, model = [], Function(forward, prototypes=nn.Parameter(torch.randn(37, 4)))
        loss = mpcl.SwAVLoss(num_crops=2, queue_length=4)
        mpcl.cached_backward(model, loss, 0.1 * torch.randn(chunks, 2, 3, 4))
        return max(most)

    # A forked rank sees only its own objects, so the search is short.
    assert run_ranks(1, lambda _: copies(16)) == run_ranks(1, lambda _: copies(4))
