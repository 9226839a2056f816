"""Habits of real training code. Each gives one process's result, or is refused on every rank.

Each scenario is a plain function, which runs in this process or on every rank of a job.
"""

import gc
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.step import RandomState
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.engines import ALONE, ENGINES
from tests.harness.engines.pytorch import PyTorch, sharded
from tests.harness.ranks import run_ranks
from tests.step.habits import (
    BOTH,
    IMAGES,
    TEXTS,
    batches,
    build,
    check,
    dense_siglip,
    joined,
    needs_saved_tensors,
    rank,
    towers,
)

ONE_UNIT = partial(PyTorch, partial(sharded, units=()))
SHARDING = {"FSDP2, one unit": ONE_UNIT} | {
    name: ENGINES[name] for name in ("FSDP2", "ZeRO 3") if name in ENGINES
}
# ZeRO's stages share a job, which is slow to start.
FAMILIES = {
    family: engines
    for family in ("DDP", "FSDP2", "ZeRO")
    if (engines := [x for name, x in ENGINES.items() if name.startswith(family)])
}
FOUR = batches([BOTH] * 4)
EVEN, UNEVEN = batches([BOTH] * 3, [BOTH] * 3), batches([BOTH] * 3, [BOTH] * 2)
APART = [IMAGES, IMAGES, TEXTS, TEXTS]


def on_two_ranks(scenario, *args):
    return run_ranks(2, lambda _: scenario(*args), timeout=30)


def alone_or_under_ddp(ranks, scenario, *args):
    if ranks == 1:
        scenario(ALONE, *args)
    else:
        on_two_ranks(scenario, ENGINES["DDP"], *args)


def on_each_rank(chunks):
    return batches(*[chunks] * (dist.get_world_size() if dist.is_initialized() else 1))


def wrapped_after_a_step(start_apart):
    wrappers = []

    def wrap(model):
        for parameter in (model.image.weight, model.text.bias):
            parameter.data += 0.1 * rank() * start_apart
        mpcl.cached_backward(model, mpcl.SigLipLoss(), UNEVEN(9)[rank()])
        wrappers.append(DDP(model))
        return model

    check(partial(PyTorch, wrap), build, UNEVEN)


@pytest.mark.parametrize("start_apart", [False, True])
def test_a_model_that_is_wrapped_after_a_step_and_passed_bare_again(start_apart):
    on_two_ranks(wrapped_after_a_step, start_apart)


def never_wrapped():
    check(ALONE, build, UNEVEN)


def test_equal_models_without_any_wrapper_are_averaged():
    on_two_ranks(never_wrapped)


def info_nce(image_features, text_features, logit_scale, logit_bias):
    a, b = image_features, text_features
    log_z = mpcl.reduce_pairs(lambda q, p, s: s * q @ p.T, a, b, logit_scale)
    return mpcl.global_mean(log_z - logit_scale * (a * b).sum(1))


def dense_info_nce(outputs):
    x = joined(outputs)
    logits = x["logit_scale"] * x["image_features"] @ x["text_features"].T
    return F.cross_entropy(logits, torch.arange(len(logits)))


class ScaleOutside:
    """An engine whose model has no scale. `outputs` reads one that the caller trains."""

    def __init__(self, engine, leaf, model):
        start = model.scale.detach()
        del model.scale
        self._inner = engine(model, learning_rate=0.1)  # faster, the scale passes through zero
        vars(self).update(vars(self._inner), dtype=self._inner.dtype)
        self._scale = leaf(start.to(self.dtype))

    def weights(self):
        return self._inner.weights() | {"scale": self._scale.detach().clone()}

    def step(self, loss, chunks):
        scale, scale.grad = self._scale, None
        value, gradients = self._inner.step(
            loss, chunks, outputs=lambda output, _: output | {"logit_scale": scale.exp()}
        )
        scale.data -= self.learning_rate * scale.grad
        return value, gradients | {"scale": scale.grad}


LEAVES = {"a parameter": nn.Parameter, "a tensor": torch.Tensor.requires_grad_}


def scale_outside_the_wrapper(engine, leaf):
    outside, loss = partial(ScaleOutside, engine, leaf), mpcl.whole_batch(info_nce)
    trained = check(outside, build, UNEVEN, loss=loss, dense=dense_info_nce, steps=4)
    scales = [None, None]
    dist.all_gather_object(scales, trained.weights()["scale"].item())
    assert scales[0] == scales[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_scale_that_no_wrapper_covers_is_averaged(family):
    def work():
        for engine, leaf in product(FAMILIES[family], LEAVES.values()):
            scale_outside_the_wrapper(engine, leaf)

    on_two_ranks(work)


def only_the_towers_are_wrapped(wrapper):
    def wrap(model):
        # The scale belongs to the model that is passed, and to none of its wrappers.
        model.image, model.text = wrapper(model.image), wrapper(model.text)
        return model

    class Unprefixed(PyTorch):
        def weights(self):
            weights = super().weights()
            return weights | without_prefix(weights)

        def step(self, *args):
            value, gradients = super().step(*args)
            return value, without_prefix(gradients)

    def without_prefix(tensors):
        return {name.replace("module.", ""): x for name, x in tensors.items()}

    loss = mpcl.whole_batch(info_nce)
    check(partial(Unprefixed, wrap), build, UNEVEN, loss=loss, dense=dense_info_nce)


@pytest.mark.parametrize("wrapper", [DDP, sharded], ids=["DDP", "FSDP2"])
def test_a_scale_beside_wrapped_towers_is_averaged(wrapper):
    on_two_ranks(only_the_towers_are_wrapped, wrapper)


def heads_outside_the_model(order, recomputes):
    """Two heads, whose biases are equal. `order` is that in which each rank uses them."""

    def with_heads(heads, order, output, _=None):
        x = output["image_features"]
        for head in (heads[index] for index in order):
            x = checkpoint(head, x, use_reentrant=True) if recomputes else head(x)
        return output | {"image_features": x}

    def make():
        torch.manual_seed(1)
        heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)).double()
        for head in heads:
            nn.init.zeros_(head.bias)
        return heads

    engine, twin, heads, twins = ENGINES["DDP"](build()), build().double(), make(), make()
    for step in range(2):
        twin.load_state_dict(engine.weights())
        pairs = zip(order(step), UNEVEN(step), strict=True)
        dense_siglip(
            [with_heads(twins, at, twin(**x)) for at, own in pairs for x in own]
        ).backward()
        outputs = partial(with_heads, heads, order(step)[rank()])
        engine.step(mpcl.SigLipLoss(), UNEVEN(step)[rank()], outputs=outputs)
        for found, expected in zip(heads.parameters(), twins.parameters(), strict=True):
            assert_equal(found.grad, expected.grad, 1e-10)


def test_heads_outside_the_model_are_found_under_a_checkpoint_and_told_apart():
    def work():
        for recomputes in (False, True):
            heads_outside_the_model(lambda step: [(0, 1), [(0, 1), (1, 0)][step]], recomputes)
        with pytest.raises(ValueError, match="cannot be told apart"):
            heads_outside_the_model(lambda _: [(0, 1), (1, 0)], False)
        with pytest.raises(ValueError, match="only some ranks used"):
            heads_outside_the_model(lambda step: [[(0, 1)] * 2, [(0,), (1,)]][step], False)

    on_two_ranks(work)


def a_gain_for_each_rank(engine):
    def gained(gain, output, _=None):
        return output | {"image_features": output["image_features"] * gain}

    engine, twin = engine(build()), build().double()
    gains = [nn.Parameter(torch.full((4,), x, dtype=torch.float64)) for x in (1.0, 1.5)]
    for step in range(3):
        twin.load_state_dict(engine.weights())
        pairs = zip(gains, UNEVEN(step), strict=True)
        value = dense_siglip([gained(gain, twin(**x)) for gain, own in pairs for x in own])
        expected = torch.autograd.grad(value, gains)[rank()]
        own = nn.Parameter(gains[rank()].detach().to(engine.dtype))
        chunks = UNEVEN(step, engine.dtype)[rank()]
        engine.step(mpcl.SigLipLoss(), chunks, outputs=partial(gained, own))
        # As in plain training, where the engine would go on to divide by the number of ranks.
        assert_equal(own.grad, 2 * expected, TOLERANCE[engine.dtype])


def test_a_parameter_that_differs_between_ranks_keeps_its_own_gradient():
    def work():
        for engines in FAMILIES.values():
            a_gain_for_each_rank(engines[-1])

    on_two_ranks(work)


def with_adapters(switches, frozen=()):
    """One frozen trunk. As in PEFT, choosing an adapter freezes the other."""

    def forward(self, images=None, texts=None):
        if switches:
            self.image.requires_grad_(texts is None)
            self.text.requires_grad_(texts is not None)
        return towers(self, *(x if x is None else self.trunk(x) for x in (images, texts)))

    return build(forward, "trunk", scale=False, frozen=("trunk", *frozen))


def switching_adapters(engine, keep, frozen_at_first=()):
    make, plain = partial(with_adapters, True, frozen_at_first), partial(with_adapters, False)
    check(engine, make, on_each_rank(APART), plain=plain, keep=keep)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("keep", [0, 1, "all"])
def test_each_adapter_learns_though_forward_switches_requires_grad(ranks, keep):
    def work(engine):
        for frozen_at_first in (["text"], ["image"], []):
            switching_adapters(engine, keep, frozen_at_first)

    alone_or_under_ddp(ranks, work)


def switching_adapters_is_refused(engine):
    engine = engine(with_adapters(True))
    before = engine.weights()
    with pytest.raises(ValueError, match="requires_grad") as caught:
        engine.step(mpcl.SigLipLoss(), on_each_rank(APART)(0, engine.dtype)[rank()])
    caught.match(r"(image|text)\.(weight|bias)")
    assert all(torch.equal(x, before[name]) for name, x in engine.weights().items())


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "DDP"])
def test_switching_requires_grad_is_refused_under_fsdp2_and_zero(family):
    def work():
        for engine in FAMILIES[family]:
            switching_adapters_is_refused(engine)

    on_two_ranks(work)


def only_the_once_tower_learns(engine, keep):
    make = partial(build, scale=False, frozen=["text"])
    once = batches([IMAGES] * 2, [IMAGES] * 2, seed=1)
    check(engine, make, on_each_rank([TEXTS] * 2), once=once, steps=5, keep=keep)


def test_a_step_that_ends_on_a_frozen_tower_leaves_the_model_sharded():
    def work():
        for engine, keep in product((ENGINES["FSDP2"], ONE_UNIT), (0, "auto")):
            only_the_once_tower_learns(engine, keep)

    on_two_ranks(work)


def a_frozen_tower_meets_a_learning_one(engine):
    for keep in (0, "auto"):
        check(engine, partial(build, frozen=["image"]), batches(APART, [IMAGES, TEXTS]), keep=keep)


def test_one_rank_may_have_no_gradient_in_a_turn_where_another_has():
    on_two_ranks(a_frozen_tower_meets_a_learning_one, ONE_UNIT)


@dataclass
class TextOut:
    pooled: torch.Tensor


class Opaque:
    def __init__(self, pooled):
        self.pooled = pooled


def returning(container, loss_kind):
    def forward(self, images, texts):
        return self.image(images).tanh(), container(self.text(texts).tanh())

    def of_rows(image, text):
        return F.cross_entropy(image @ text.pooled.T, torch.arange(len(image)))

    def of_lists(images, texts):
        return of_rows(torch.cat(images), container(torch.cat([x.pooled for x in texts])))

    def dense(outputs):
        return of_lists(*zip(*outputs, strict=True))

    loss = mpcl.whole_batch(of_rows) if loss_kind == "whole_batch" else of_lists
    for keep in (0, 2):
        check(ALONE, partial(build, forward, scale=False), FOUR, loss=loss, dense=dense, keep=keep)


@pytest.mark.parametrize("loss_kind", ["a callable", "whole_batch"])
def test_a_dataclass_in_the_output_carries_its_gradient(loss_kind):
    returning(TextOut, loss_kind)


@pytest.mark.parametrize("loss_kind", ["a callable", "whole_batch"])
def test_an_unknown_object_that_holds_a_graph_is_refused_by_its_class(loss_kind):
    with pytest.raises(ValueError, match="Opaque"):
        returning(Opaque, loss_kind)


def assigning(key, query):
    key.data = key.data * 0.999 + query.data * 0.001


def in_place(key, query):
    key.data.mul_(0.999).add_(query.data, alpha=0.001)


def moco(engine, update, keep):
    """`text` is the key encoder. It starts as a copy, so the first step hardly moves it."""

    def forward(self, images, texts):
        update(self.text.weight, self.image.weight)
        update(self.text.bias, self.image.bias)
        return towers(self, images, texts)

    def make():
        model = build(forward, frozen=["text"])
        model.text.load_state_dict(model.image.state_dict())
        return model

    # The tolerance of bfloat16, within which a second update goes unseen.
    check(engine, make, on_each_rank([BOTH] * 3), keep=keep, replay_tolerance=2e-2, steps=4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("update", [assigning, in_place])
def test_a_momentum_encoder_moves_once_for_each_microbatch(ranks, update):
    def work(engine):
        for keep in ("all", 0, 1, "0B"):
            moco(engine, update, keep)

    alone_or_under_ddp(ranks, work)


def sharded_moco(engine, update):
    """The refusal, or None where the result is right."""
    try:
        moco(engine, update, keep=0)
    except ValueError as error:
        assert "text.weight" in str(error) or "text.bias" in str(error), error
        return error
    return None


@pytest.mark.parametrize("engine", SHARDING)
def test_a_sharded_momentum_encoder_is_right_or_refused_by_name(engine):
    def work():
        # torch itself ignores an assignment to the `.data` of a DTensor, which a block's shard is.
        updates = [in_place] + [assigning] * (engine != "FSDP2")
        return [sharded_moco(SHARDING[engine], x) is not None for x in updates]

    refused = on_two_ranks(work)
    assert refused[0] == refused[1]


def clamping_the_scale(engine, keep):
    def forward(self, images, texts):
        self.scale.data.clamp_(0.5, 0.501)
        return towers(self, images, texts)

    check(engine, partial(build, forward), on_each_rank([BOTH] * 3), keep=keep)


def embedding_with_max_norm(engine, keep):
    def forward(self, images, texts):
        return towers(self, images, self.table(texts.argsort()[:, :2] + 4 * (texts[:, :2] > 0)))

    def make():
        model = build(forward)
        model.table = nn.Sequential(nn.Embedding(8, 2, max_norm=0.5), nn.Flatten())
        return model

    check(engine, make, on_each_rank([BOTH] * 3), keep=keep)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_clamped_scale_and_an_embedding_with_max_norm_are_not_refused(ranks):
    def work(engine):
        for keep in (0, 1, "all"):
            clamping_the_scale(engine, keep)
            embedding_with_max_norm(engine, keep)

    alone_or_under_ddp(ranks, work)


def running_gain(keep, is_buffer=True):
    def make(read):
        def forward(self, images, texts):
            output, gain = towers(self, images, texts), self.gain if is_buffer else outside
            gain.data.lerp_(output["image_features"].detach().abs().mean(0), 0.3)
            return output | {"image_features": output["image_features"] * read(gain)}

        model, outside = build(forward), torch.ones(4, dtype=torch.float64)
        if is_buffer:
            model.register_buffer("gain", torch.ones(4))
        return model

    check(ALONE, partial(make, lambda x: x), FOUR, plain=partial(make, torch.clone), keep=keep)


@pytest.mark.parametrize("keep", [0, 2, "all"])
def test_a_kept_graph_sees_the_buffer_as_its_forward_did(keep):
    running_gain(keep)


@needs_saved_tensors
def test_a_kept_graph_whose_tensor_outside_the_model_was_overwritten_is_refused():
    with pytest.raises(mpcl.ReplayError):
        running_gain("all", is_buffer=False)


class WithRouterLoss(torch.autograd.Function):
    """As in mixtures of experts: any backward through `x` also backpropagates `loss`."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def router_loss_on_uneven_ranks(engine, keep=0):
    def make(weight):
        def forward(self, images, texts):
            output, gates = towers(self, images, texts), self.router(images).softmax(1)
            features = output["image_features"] * gates
            loss = weight * gates.mean(0).square().sum()
            return output | {"image_features": WithRouterLoss.apply(features, loss)}

        return build(forward, "router")

    # Engines average over the two ranks what each adds to its own backward.
    data = batches([BOTH] * 4, [BOTH])
    check(engine, partial(make, 1.0), data, plain=partial(make, 0.5), keep=keep)


@pytest.mark.parametrize("engine", [x for x in ("DDP", "FSDP2", "ZeRO 3") if x in ENGINES])
def test_padding_adds_nothing_to_a_loss_that_is_attached_in_forward(engine):
    def work():
        for keep in (0, "all"):
            router_loss_on_uneven_ranks(ENGINES[engine], keep)

    on_two_ranks(work)


def counting_with_grad_on(keep, once=False, recomputes=False):
    def counted(self, x):
        if torch.is_grad_enabled():
            self.counts += (x > 0).sum(0)
        return x.tanh()

    def forward(self, **inputs):
        def trunk(x):
            if recomputes:
                return checkpoint(counted, self, self.trunk(x), use_reentrant=True)
            return counted(self, self.trunk(x))

        return towers(self, **{name: trunk(x) for name, x in inputs.items()})

    def make():
        model = build(forward, "trunk")
        model.register_buffer("counts", torch.zeros(4))
        return model

    if once:
        check(ALONE, make, batches([TEXTS] * 2), once=batches([IMAGES] * 2, seed=1), keep=keep)
    else:
        check(ALONE, make, FOUR, keep=keep)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("recomputes", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize(
    ("keep", "once"), [(0, False), (2, False), ("all", False), ("0B", False), (0, True), (1, True)]
)
def test_a_counter_that_needs_grad_on_counts_each_microbatch_once(keep, once, recomputes):
    counting_with_grad_on(keep, once, recomputes)


def counted_calls(self, x):
    self.state += 1
    return x * (1 + 0.1 * self.state)


def replaced_tensor(self, x):
    self.state = 0.7 * self.state + 0.3 * x.detach().mean(0)
    return x - self.state


def updated_tensor(self, x):
    return x - self.state.lerp_(x.detach().mean(0), 0.3)


def growing_list(self, x):
    self.state.append(x.mean().item())
    return x - sum(self.state) / len(self.state)


ZEROS = partial(torch.zeros, 4, dtype=torch.float64)
STARTS = {counted_calls: int, replaced_tensor: ZEROS, updated_tensor: ZEROS, growing_list: list}


def state_in_an_attribute(advance, keep):
    def forward(self, images, texts):
        return towers(self, advance(self, images), texts)

    def make():
        model = build(forward)
        model.state = STARTS[advance]()
        return model

    check(ALONE, make, FOUR, state=["state"], keep=keep)


@pytest.mark.parametrize("advance", STARTS)
def test_state_in_a_plain_attribute_ends_as_after_one_pass(advance):
    for keep in ("all", 0, 2):
        state_in_an_attribute(advance, keep)


def replacing_a_parameter(self, x):
    self.usage = nn.Parameter(0.9 * self.usage + 0.1 * x.mean(0), requires_grad=False)
    return x


def swapping_modules(self, x):
    self.first, self.second = self.second, self.first
    return self.first(x)


def writing_in_every_third(self, x):
    self.calls += 1
    if self.calls % 3 == 0:
        self.usage.data += 0.1
    return x + self.usage


@pytest.mark.parametrize("habit", [replacing_a_parameter, swapping_modules, writing_in_every_third])
def test_parameters_and_modules_that_forward_replaces_or_writes_late(habit):
    def make():
        model = build(lambda self, images, texts: towers(self, habit(self, images), texts))
        model.usage, model.calls = nn.Parameter(torch.zeros(4), requires_grad=False), 0
        model.first, model.second = nn.Tanh(), nn.Sigmoid()
        return model

    for keep in (0, 1, "auto"):
        check(ALONE, make, FOUR, keep=keep)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module():
    def make():
        model = build(lambda self, images, texts: towers(self, self.norm(images), texts))
        model.norm = torch.jit.script(nn.BatchNorm1d(4))
        return model

    check(ALONE, make, FOUR, keep=0)


def test_sparse_gradients_under_ddp_and_a_recurrent_layer_under_fsdp2():
    def with_trunk(make_trunk, run):
        model = build(lambda self, images, texts: towers(self, images, run(self.trunk, texts)))
        model.trunk = make_trunk()
        return model

    def work():
        make = partial(with_trunk, partial(nn.LSTM, 4, 4), lambda trunk, x: trunk(x)[0])
        check(ONE_UNIT, make, EVEN, keep=0, steps=4)

        bag = partial(nn.EmbeddingBag, 4, 4, sparse=True)
        make = partial(with_trunk, bag, lambda trunk, x: trunk(x.argsort()[:, :2]))
        model, twin = DDP(make().double()), make().double()
        mpcl.cached_backward(model, mpcl.SigLipLoss(), EVEN(0)[rank()])
        dense_siglip([twin(**x) for own in EVEN(0) for x in own]).backward()
        found, expected = (x.trunk.weight.grad.to_dense() for x in (model.module, twin))
        assert_equal(found, expected, 1e-10)

    on_two_ranks(work)


def hooks_on_parameters(engine):
    def make(seen):
        def hook(gradient):
            seen.append(gradient is not None)
            return gradient * 0.1

        model = build().double()
        model.image.weight.register_hook(hook)
        model.text.weight.register_hook(hook)
        return model

    seen, once = [], batches([IMAGES] * 2, [IMAGES] * 2, seed=1)
    data = on_each_rank([TEXTS] * 2)
    check(engine, partial(make, seen), data, plain=partial(make, []), once=once)
    assert seen and all(seen)


def test_a_hook_on_a_parameter_never_gets_none():
    on_two_ranks(hooks_on_parameters, ENGINES["DDP"])


def weighted_pairs(a, b, logit_scale, weights):
    logits = logit_scale * a @ b.T
    return F.binary_cross_entropy_with_logits(logits, torch.eye(len(a)).to(a), weight=weights)


def scale_in_a_closure(a, b, logit_scale, weights):
    log_z = mpcl.reduce_pairs(lambda q, p: logit_scale * q @ p.T, a, b)
    return mpcl.global_mean(log_z - logit_scale * (a * b).sum(1))


def scale_clamped_in_place(a, b, logit_scale, weights):
    return F.cross_entropy(logit_scale.clamp_(max=2.5) * a @ b.T, torch.arange(len(a)))


def constants_in_the_output(function, learns_scale):
    def forward(self, images, texts):
        scale = 3 * self.scale if learns_scale else images.new_tensor(3.0)
        a, b = self.image(images).tanh(), self.text(texts).tanh()
        return {"a": a, "b": b, "logit_scale": scale, "weights": texts[:, 0].sigmoid()}

    def dense(outputs):
        return function(**joined(outputs))

    make, loss = partial(build, forward, scale=learns_scale), mpcl.whole_batch(function)
    for keep in (0, 2, "all"):
        check(ALONE, make, FOUR, loss=loss, dense=dense, keep=keep)


@pytest.mark.parametrize(
    ("function", "learns_scale"),
    [
        (weighted_pairs, True),
        (scale_in_a_closure, False),
        (scale_clamped_in_place, False),
        (scale_clamped_in_place, True),
    ],
)
def test_a_function_that_works_when_called_directly_works_in_the_step(function, learns_scale):
    constants_in_the_output(function, learns_scale)


@contextmanager
def without_collection():
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def out_of_memory_in_the_first_pass(engine):
    def forward(self, images, texts):
        hidden = self.trunk(images).tanh()
        activations.append(StorageWeakRef(hidden.untyped_storage()))
        if len(activations) == 3 and rank() == 0:
            raise torch.OutOfMemoryError("planted")
        return towers(self, hidden, texts)

    activations, engine = [], engine(build(forward, "trunk"))
    with without_collection():
        try:
            engine.step(mpcl.SigLipLoss(), on_each_rank([BOTH] * 4)(0)[rank()], keep="all")
        except torch.OutOfMemoryError:
            pass
        else:
            pytest.fail("the error was lost")
        alive = sum(not x.expired() for x in activations)
    assert len(activations) >= 3 and not alive, f"{alive} of {len(activations)} are alive"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_step_frees_its_graphs_without_the_garbage_collector(ranks):
    alone_or_under_ddp(ranks, out_of_memory_in_the_first_pass)


def scale_computed_before_the_step(keep):
    model = build(scale=False).double()
    scale = nn.Parameter(torch.tensor(0.7, dtype=torch.float64)).exp()

    def outputs(output, _):
        return output | {"logit_scale": scale}

    mpcl.cached_backward(model, mpcl.SigLipLoss(), FOUR(0)[0], outputs=outputs, keep=keep)


@pytest.mark.parametrize("keep", [0, "all"])
def test_a_graph_that_was_built_before_the_step_is_named(keep):
    with pytest.raises(ValueError, match="before the step"):
        scale_computed_before_the_step(keep)


def an_empty_rank_without_a_graph(engine):
    def forward(self, images=None, texts=None):
        if images is not None:
            return towers(self, images, texts)
        empty = torch.zeros(0, 4, dtype=self.image.weight.dtype)
        features = {"image_features": empty, "text_features": empty}
        return features | {"logit_scale": 2.0, "logit_bias": -1.0}

    check(engine, partial(build, forward, scale=False), batches([BOTH] * 2, [()]))


def test_an_empty_rank_may_return_zeros_without_a_graph():
    on_two_ranks(an_empty_rank_without_a_graph, ENGINES["DDP"])


def a_second_scale(shape, shared=("logit_scale",)):
    def forward(self, images, texts):
        return self.image(images), self.text(texts), self.scale.exp(), self.scale.reshape(shape)

    def both(a, b, logit_scale, other):
        return sum(F.cross_entropy(s * a @ b.T, torch.arange(len(a))) for s in (logit_scale, other))

    model = build(forward).double()
    mpcl.cached_backward(model, mpcl.whole_batch(both, shared), batches([BOTH] * 5)(0)[0])


@pytest.mark.parametrize("shape", [(), (1,)])
def test_the_error_for_a_second_scale_points_to_shared(shape):
    a_second_scale(shape, shared=("logit_scale", "other"))
    with pytest.raises((ValueError, RuntimeError), match="shared"):
        a_second_scale(shape)


def rounding_apart(x):
    """As a GPU's kernels do from one run to the next."""
    return x * (1 + 2e-4) if mpcl.is_replay() else x


def float32_products(precision):
    def forward(self, images, texts):
        return rounding_apart(self.image(images)), self.text(texts), 2.0

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        mpcl.cached_backward(build(forward), mpcl.ClipLoss(), FOUR(0, torch.float32)[0])
    finally:
        torch.set_float32_matmul_precision(before)


def test_the_automatic_tolerance_follows_the_precision_of_float32_products():
    with pytest.raises(mpcl.ReplayError):
        float32_products("highest")
    float32_products("high")


def autocast_inside_forward(wrap):
    def forward(self, images, texts):
        with torch.autocast("cpu"):
            a, b = self.image(images), self.text(texts)
        return a.float(), b.float(), 2.0

    def outputs(output, _):
        return rounding_apart(output[0]), *output[1:]

    chunks = FOUR(0, torch.float32)[0]
    mpcl.cached_backward(wrap(build(forward)), mpcl.ClipLoss(), chunks, outputs=outputs)


@needs_saved_tensors
def test_the_automatic_tolerance_allows_for_an_autocast_inside_a_compiled_forward():
    autocast_inside_forward(lambda model: model)
    autocast_inside_forward(partial(torch.compile, backend="aot_eager"))


class GraphSafeTracker:
    """Its states are generators, which a captured CUDA graph goes on drawing from."""

    def __init__(self, states):
        self.states = states

    def get_states(self):
        return dict(self.states)

    def set_states(self, states):
        self.states = states


def restoring_a_trackers_generators():
    generators = {"model": torch.Generator().manual_seed(1), "expert": torch.Generator()}
    tracker = GraphSafeTracker(dict(generators))

    def draw():
        return [torch.rand(3, generator=x).tolist() for x in generators.values()]

    state, first = RandomState(trackers=[tracker]), draw()
    later, second = state.now(), draw()
    for saved, expected in ((state, first), (later, second), (state, first)):
        saved.restore()
        assert all(tracker.states[name] is x for name, x in generators.items())
        assert draw() == expected


def test_a_trackers_generators_are_restored_in_place():
    restoring_a_trackers_generators()


def backward_inside_forward(keep):
    def forward(self, images, texts):
        if torch.is_grad_enabled():
            self.head(images).square().mean().backward()
        return towers(self, images, texts)

    check(ALONE, partial(build, forward, "head"), FOUR, keep=keep)


def test_a_backward_inside_a_forward_whose_graph_is_dropped_is_refused():
    with pytest.raises(ValueError, match="inside forward"):
        backward_inside_forward("0B")
