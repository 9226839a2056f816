"""Draws models, engines and batches from seeds, and compares three steps with one process.

`python -m tests.step.drawn FIRST COUNT` runs many seeds, and `... SEED` one, with its tracebacks.
A case passes if it is equal, or if mpcl refuses it on every rank before the optimizer.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, namedtuple
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mpcl
import tests.conftest  # noqa: F401  (the environment, when run without pytest)
from mpcl.losses import reference
from tests.harness.compare import TOLERANCE
from tests.harness.engines import ENGINES
from tests.harness.engines.pytorch import PyTorch, sharded
from tests.harness.ranks import from_every_rank, rank_outcomes

WIDTH, STEPS, LEARNING_RATE = 6, 3, 0.1
SEEDS_IN_A_JOB, HANG_SECONDS = 100, 20
HAS_ZERO = "ZeRO 0" in ENGINES


# Habits that are a layer of a tower


class Layer(nn.Module):
    # `Program` sets these: whether state is cloned for use, and an attached loss's weight.
    clones, share = True, 1.0

    def use(self, state):
        return state.clone() if self.clones else state


def vector():
    return nn.Parameter(0.5 + torch.rand(WIDTH))


def summary(h):
    """Near one, different for each microbatch, and defined without rows."""
    return 1 + 0.5 * (h.detach().sum(0) + 0.3).tanh()


class Gain(Layer):
    def __init__(self, write, is_buffer):
        super().__init__()
        self.write = write
        (self.register_buffer if is_buffer else self.__setattr__)("state", torch.ones(WIDTH))

    def forward(self, h):
        if self.write == "assigned":
            self.state = self.state.lerp(summary(h), 0.3)
        else:
            (self.state.data if self.write == ".data" else self.state).lerp_(summary(h), 0.3)
        return h * self.use(self.state)


class BatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2, eps=0.5)  # well conditioned on a single row

    def forward(self, h):
        return h + super().forward(h.unflatten(1, (2, WIDTH // 2))).flatten(1) / 2


class GradCounter(Layer):
    def __init__(self, is_used):
        super().__init__()
        self.is_used = is_used
        self.register_buffer("state", torch.zeros((), dtype=torch.int64))

    def forward(self, h):
        if torch.is_grad_enabled():
            self.state += len(h) + 1
        return h + int(self.state) % 5 / 10 if self.is_used else h


class Calls(Layer):
    def __init__(self):
        super().__init__()
        self.state = 0

    def forward(self, h):
        self.state += 1
        return h + self.state % 5 / 10


class History(Layer):
    def __init__(self):
        super().__init__()
        self.state = []

    def forward(self, h):
        self.state.append(len(h))
        return h + (sum(self.state) + len(self.state)) % 5 / 10


class Teacher(Layer):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = vector(), vector().requires_grad_(False)

    def forward(self, h):
        self.teacher.data.lerp_(self.student.data, 0.2)
        return h * self.student + h.roll(1, 1) * self.use(self.teacher) / 2


class Clamp(Layer):
    def __init__(self, bound):
        super().__init__()
        self.clamped, self.bound = vector(), bound

    def forward(self, h):
        self.clamped.data.clamp_(max=self.bound)
        return h * (self.clamped - 1).exp()


class Hooked(Layer):
    def forward(self, h):
        h = h.roll(1, 1)
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient / 2)
        return h


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, loss):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Router(Layer):
    def __init__(self):
        super().__init__()
        self.weight = vector()

    def forward(self, h):
        loss = (h * self.weight).square().sum() + self.weight.sum()
        return Attach.apply(h, loss * self.share / 50)


class Dropout(Layer):
    def forward(self, h):
        return h * F.dropout(torch.ones(h.shape), 0.2)  # the same mask in every dtype


class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, h):
        return h + super().forward(h).tanh()


class Checkpointed(Layer):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(Block(), Dropout()), reentrant

    def forward(self, h):
        return checkpoint(self.inner, h, use_reentrant=self.reentrant and h.requires_grad)


class Adapters(Layer):
    """One for each tower, chosen as by PEFT's `set_adapter`."""

    def __init__(self):
        super().__init__()
        self.a, self.b = vector(), vector()

    def forward(self, h, side):
        self.a.requires_grad_(side == "a")
        self.b.requires_grad_(side == "b")
        return h * getattr(self, side)


LAYERS = {
    **{
        f"{where} {write}": partial(Gain, write, where == "buffer")
        for where in ("buffer", "attribute")
        for write in ("in place", ".data", "assigned")
    },
    "batch norm": BatchNorm,
    "grad counter": partial(GradCounter, is_used=False),
    "used grad counter": partial(GradCounter, is_used=True),
    "int attribute": Calls,
    "list attribute": History,
    "teacher": Teacher,
    "clamp": partial(Clamp, 1.0),
    "idle clamp": partial(Clamp, 100.0),
    "activation hook": Hooked,
    "attached loss": Router,
    "dropout": Dropout,
    "block": Block,
    "checkpoint": partial(Checkpointed, reentrant=False),
    "reentrant checkpoint": partial(Checkpointed, reentrant=True),
}


# The model, and what it returns

Pooled = namedtuple("Pooled", "pooled")
row_type = cache(partial(namedtuple, "Row"))


@dataclass
class Record:
    pooled: torch.Tensor


class Opaque:
    def __init__(self, pooled):
        self.pooled = pooled


BOXES = {
    "tensor": lambda x: x,
    "dict": lambda x: {"pooled": x},
    "tuple": lambda x: (x,),
    "namedtuple": Pooled,
    "dataclass": Record,
    "class": Opaque,
}
# Each loss's dense form, and the names of the two towers' features.
LOSSES = {
    "ClipLoss": (reference.clip_loss, "image_features", "text_features"),
    "SigLipLoss": (reference.siglip_loss, "image_features", "text_features"),
    "RetrievalLoss": (reference.retrieval_loss, "queries", "passages"),
}


def unboxed(x):
    if isinstance(x, dict):
        return x["pooled"]
    return x[0] if isinstance(x, tuple) else getattr(x, "pooled", x)


class Towers(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, habits = case, case.habits
        layers = {name: LAYERS[name]() for name in habits if name in LAYERS}
        for side in "ab":
            own = [layer for name, layer in layers.items() if side in habits[name]]
            setattr(self, side, nn.Sequential(Block(), *own, Block()))
        if "tied weights" in habits:
            self.b[-1].weight = self.a[-1].weight
        for side in habits.get("frozen tower", ""):
            getattr(self, side).requires_grad_(False)
        for side in habits.get("frozen layer", ""):
            getattr(self, side)[0].requires_grad_(False)
        for side in habits.get("parameter hook", ""):
            if (weight := getattr(self, side)[0].weight).requires_grad:
                weight.register_hook(lambda gradient: gradient / 10)
        if "branches" in habits:
            self.branches = nn.ModuleList([nn.Identity(), Block(), Block()])
        if "adapters" in habits:
            self.adapters = Adapters()
        if "unused" in habits:
            self.unused, self.unused_block = vector(), Block()
        if case.scale == "learned":
            self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, branch, **inputs):
        case, output = self.case, {}
        for side, x in inputs.items():
            h = getattr(self, side)(x)
            if side in case.habits.get("branches", ""):
                h = self.branches[branch](h)
            if "adapters" in case.habits:
                h = self.adapters(h, side)
            if side == case.habits.get("microbatch_loss"):
                output["microbatch_loss"] = h.square().sum() / 20, len(h)
            output[case.name(side)] = BOXES[case.box if side == "b" else "tensor"](F.normalize(h))
        if "b" in inputs:
            output["logit_scale"] = self.log_scale.exp() if case.scale == "learned" else 3.0
            if case.loss == "SigLipLoss":
                output["logit_bias"] = -1.0
        if case.returns == "namedtuple":
            return row_type(tuple(output))(**output)
        return output if case.returns == "dict" else tuple(output.values())


class Program:
    """What a user writes: the model, a temperature outside it, `outputs` and the loss."""

    def __init__(self, case, dtype, is_reference=False):
        torch.default_generator.manual_seed(case.seed)
        self.case, self.dtype, self.model = case, dtype, Towers(case).to(dtype)
        self.outside = nn.Parameter(torch.zeros(1, dtype=dtype))
        for module in self.model.modules():
            if isinstance(module, Gain):
                module.state = module.state.to(dtype)
            if isinstance(module, Layer):
                module.clones = is_reference or "no clones" not in case.habits
                module.share = 1 / case.ranks if is_reference else 1

    def parameters(self):
        return dict(self.model.named_parameters(), outside=self.outside)

    def state(self):
        """Buffers, plain attributes and the generator."""
        found = {name: x.state for name, x in self.model.named_modules() if hasattr(x, "state")}
        found |= dict(self.model.named_buffers(), generator=torch.rand(1))
        return {name: listed(x) for name, x in found.items()}

    def begin(self, step, rank):
        """Seeds the generator, and returns the rank's `chunks` and `once`."""
        torch.default_generator.manual_seed((self.case.seed * STEPS + step) * 3 + rank)

        def chunk(sides, rows, branch):
            inputs = {side: torch.randn(rows, WIDTH).to(self.dtype) for side in sides}
            return {"branch": branch, **inputs}

        return [[chunk(*x) for x in part] for part in self.case.plan[step][rank]]

    def named(self, output):
        names = (self.case.name("a"), self.case.name("b"), "logit_scale", "logit_bias")
        return dict(output if isinstance(output, dict) else zip(names, output, strict=False))

    def outputs(self, output, chunk):
        output, b = self.named(output), self.case.name("b")
        if b in output and self.case.unboxes:
            output[b] = unboxed(output[b])
        if b in output and self.case.scale == "outside":
            output["logit_scale"] = output["logit_scale"] * self.outside.exp()
        return output

    def loss(self):
        loss = getattr(mpcl, self.case.loss)()

        def function(a, b, logit_scale, logit_bias=None):
            return loss(a, unboxed(b), logit_scale, *([] if logit_bias is None else [logit_bias]))

        def of_lists(a, b, logit_scale, logit_bias=(None,)):
            scale = sum(logit_scale) / len(logit_scale)
            return function(torch.cat(a), torch.cat([*map(unboxed, b)]), scale, logit_bias[0])

        forms = {"mpcl": loss, "whole_batch": mpcl.whole_batch(function), "callable": of_lists}
        return forms[self.case.form]


def listed(x):
    return None if x is None else torch.as_tensor(x).tolist()


# The generator

SHARES = {"bare": 4, "DDP": 3, "DDP find_unused": 2, "DDP bucket_view": 2, "DDP both": 1}
SHARES |= {"FSDP2": 3, "FSDP2 blocks": 3} | {f"ZeRO {stage}": 1.5 for stage in range(4)}
COMMON = ["frozen tower", "frozen layer", "branches", "microbatch_loss", "dropout", "no clones"]
HABITS = [*LAYERS, *COMMON, *COMMON, "tied weights", "parameter hook", "adapters", "unused"]
# These engines themselves lose a write to a parameter, or a hook on it.
UNDEFINED = {
    "teacher": ("FSDP2", "ZeRO 3"),
    "clamp": ("FSDP2", "ZeRO 1", "ZeRO 2", "ZeRO 3"),
    "parameter hook": ("FSDP2",),
}
KEEPS = [0, 0, 1, 2, "all", "all", "0B", "2KiB", "1GiB", "default"]


@dataclass
class Case:
    seed: int
    engine: str
    ranks: int
    habits: dict  # the towers that have each; a layer in "ab" is shared
    layout: str  # "together", "apart" or "once"
    loss: str
    form: str
    scale: str
    returns: str
    box: str  # around the second tower's features
    unboxes: bool  # in `outputs`, and not in the loss
    keep: list
    aligned: bool  # all ranks run the same modules in each turn
    # For each step and rank, `chunks` and `once` as lists of (towers, rows, branch).
    plan: list = field(default_factory=list, repr=False)

    def name(self, side):
        return LOSSES[self.loss][1 + (side == "b")] if self.form == "mpcl" else side


def draw(seed):
    rng = random.Random(seed)
    pick = rng.choice
    engine = rng.choices([*SHARES], [*SHARES.values()])[0]
    ranks, layout = pick([1, 2, 2, 2, 3]), pick(["together", "apart", "once"])
    habits = {}
    for name in rng.sample(HABITS, rng.randint(1, 6)):
        if not engine.startswith(UNDEFINED.get(name, ())):
            is_single = name in ("frozen tower", "microbatch_loss", "reentrant checkpoint")
            habits[name] = pick(["a", "b"] if is_single else ["a", "b", "ab"])
    if "no clones" in habits and layout == "together":  # one forward would overwrite its own state
        habits = {name: sides[-1] if name in LAYERS else sides for name, sides in habits.items()}
    if "microbatch_loss" in habits and layout == "once":
        habits["microbatch_loss"] = "b"
    form = "mpcl" if layout == "once" else pick(["mpcl", "whole_batch", "callable"])
    is_positional = layout == "together" and "microbatch_loss" not in habits
    case = Case(
        seed,
        engine,
        ranks,
        habits,
        layout,
        loss=pick([*LOSSES][layout == "once" :]),
        form=form,
        scale=pick(["constant", "constant", "learned", "learned", "outside"]),
        returns=pick(["dict", "tuple", "namedtuple"]) if is_positional else "dict",
        box=pick(["tensor"] * 4 + [*BOXES]),
        unboxes=form == "mpcl" or rng.random() < 0.3,
        keep=pick([[pick(KEEPS)] * ranks, rng.choices(KEEPS, k=ranks)]),
        aligned=engine in ("FSDP2 blocks", "ZeRO 3") and rng.random() < 0.92,
    )
    branch_by = pick(["step", "turn"] if case.aligned else ["step", "turn", "rank", "chunk"])
    case.plan = [draw_step(rng, case, step, branch_by) for step in range(STEPS)]
    return case


def draw_step(rng, case, step, branch_by):
    def draw_turns():
        a, b = (["a"] * rng.randint(1, 3), ["b"] * rng.randint(1, 3))
        if case.layout == "apart":
            return rng.sample(a + b, len(a + b)), []
        return (b, a) if case.layout == "once" else (["ab"] * rng.randint(1, 4), [])

    # A rank with fewer microbatches pads with its last, and updates its teacher less often.
    turns_differ = case.layout == "apart" or ("branches" in case.habits and branch_by == "turn")
    is_even = "teacher" in case.habits or (case.aligned and turns_differ)
    common, totals, plan = draw_turns(), [0], []
    while sum(totals) < 3:
        totals = [rng.randint(0, 6) for _ in range(case.ranks)]
    for rank, total in enumerate(totals):
        parts, rows = common if is_even else draw_turns(), {}
        for sides in ("a", "b", "ab"):
            cuts = [rng.randint(0, total) for _ in range(sum(x.count(sides) for x in parts) - 1)]
            rows[sides] = [end - start for start, end in pairwise([0, *sorted(cuts), total])]
        plan.append([[], []])
        for part, chunks in zip(parts, plan[-1], strict=True):
            for turn, sides in enumerate(part):
                by = {"step": step, "turn": turn, "rank": rank + step, "chunk": rng.randrange(3)}
                chunks.append((sides, rows[sides].pop(), by[branch_by] % 3))
    return plan


# The engines


def wrap(engine, model):
    if engine.startswith("DDP"):
        return DistributedDataParallel(
            model,
            find_unused_parameters=engine.endswith(("find_unused", "both")),
            gradient_as_bucket_view=engine.endswith(("bucket_view", "both")),
        )
    if engine.startswith("FSDP2"):
        # The root holds the towers' last layers, whose weights may be tied.
        blocks = list(model.modules())[1:] if engine.endswith("blocks") else ()
        own = [x for x in blocks if list(x.parameters(recurse=False))]
        return sharded(model, [x for x in own if x not in (model.a[-1], model.b[-1])])
    return model


def train(case, rank, gathered):
    """What this rank sees in each step, up to a refusal."""
    is_zero = case.engine.startswith("ZeRO")
    program = Program(case, torch.float32 if is_zero else torch.float64)
    start = ENGINES[case.engine] if is_zero else partial(PyTorch, partial(wrap, case.engine))
    engine, outside = start(program.model, learning_rate=LEARNING_RATE), program.outside

    def read(tensors, of_outside):
        return {name: listed(x) for name, x in (tensors | {"outside": of_outside}).items()}

    steps, weights = [], read(engine.weights(), outside)
    loss, options = (
        program.loss(),
        {} if case.keep[rank] == "default" else {"keep": case.keep[rank]},
    )
    if case.scale == "outside" or (case.unboxes and case.box != "tensor"):
        options["outputs"] = program.outputs
    for step in range(STEPS):
        chunks, once = program.begin(step, rank)
        steps.append(seen := {"before": weights, "refusal": None})
        try:
            value = engine.backward(loss, chunks, once=once, **options)
        except (ValueError, mpcl.ReplayError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = Path(mpcl.__file__).parent in Path(frame.filename).parents
            if not (is_ours and frame.line.startswith("raise")):
                raise
            seen["refusal"] = type(error).__name__, str(error)
        refusals = gathered(seen["refusal"])
        assert len({x and x[0] for x in refusals}) == 1, f"the ranks refuse unalike: {refusals}"
        if seen["refusal"]:
            seen["after"] = read(engine.weights(), outside)
            break
        seen |= {"loss": listed(value), "state": program.state()}
        seen["gradients"] = read(engine.gradients(), outside.grad)
        engine.update()
        if outside.grad is not None:
            outside.data, outside.grad = outside.data - LEARNING_RATE * outside.grad, None
        seen["after"] = weights = read(engine.weights(), outside)
    return steps


# The reference


def judge(case, ranks):
    """The reason for a refusal, or None if `ranks[rank][step]` equals one process."""
    twins = [Program(case, torch.float64, is_reference=True) for _ in ranks]
    learning = [name for name, p in twins[0].parameters().items() if p.requires_grad]
    is_zero = case.engine.startswith("ZeRO")
    close = partial(assert_close, TOLERANCE[torch.float32 if is_zero else torch.float64])
    for step, seen in enumerate(zip(*ranks, strict=True)):
        if seen[0]["refusal"]:
            return refusal(case, seen, learning)
        loss, gradients, states = solve(case, step, twins, [x["before"] for x in seen], learning)
        # A small gradient is what is left of terms as large as the others.
        floor = max(float(x.norm()) for x in gradients.values()) / 10
        for rank, (found, twin) in enumerate(zip(seen, twins, strict=True)):
            where = f"step {step}, rank {rank}"
            close(found["loss"], loss, f"{where}: the loss")
            for name, p in twin.parameters().items():
                actual, expected = found["gradients"].get(name), gradients.get(name)
                # ZeRO's flat buffers have zeros in place of None.
                assert is_zero or actual is None or expected is not None, f"{where}: {name} has one"
                zeros = torch.zeros_like(p)
                actual, expected = (zeros if x is None else x for x in (actual, expected))
                close(actual, expected, f"{where}: the gradient of {name}", floor)
                close(found["after"][name], p - LEARNING_RATE * expected, f"{where}: {name}")
            for name, expected in states[rank].items():
                close(found["state"][name], expected, f"{where}: the state {name}")
    return None


def solve(case, step, twins, weights, learning):
    """One graph over every rank's twin: the loss, its gradients, and each rank's state."""
    with torch.no_grad():
        for twin, own in zip(twins, weights, strict=True):
            for name, p in twin.parameters().items():
                p.grad = None
                p.copy_(torch.tensor(own[name], dtype=p.dtype))
            if case.engine.startswith("DDP"):
                for x, first in zip(twin.model.buffers(), twins[0].model.buffers(), strict=True):
                    x.copy_(first)
    columns, states = {}, []
    for rank, twin in enumerate(twins):
        chunks, once = twin.begin(step, rank)
        for chunk in chunks + once:
            for name, x in twin.outputs(twin.model(**chunk), chunk).items():
                columns.setdefault(name, []).append(x)
        states.append(twin.state())
    features = (torch.cat([*map(unboxed, columns[case.name(side)])]) for side in "ab")
    shared = (columns[name] for name in ("logit_scale", "logit_bias") if name in columns)
    loss = LOSSES[case.loss][0](*features, *(sum(x) / len(x) for x in shared))
    if "microbatch_loss" in columns:
        total, count = map(sum, zip(*columns["microbatch_loss"], strict=True))
        loss = loss + total / count
    copies = [(n, p) for twin in twins for n, p in twin.parameters().items() if n in learning]
    for _, p in copies:
        p.requires_grad_()
    loss.backward()
    gradients = {}
    for name, p in copies:
        if p.grad is not None:
            gradients[name] = gradients.get(name, 0) + p.grad
    return loss, gradients, states


def refusal(case, seen, learning):
    for found in seen:
        for name in learning:
            before, after = found["before"][name], found["after"][name]
            # The model's own clamp may have run.
            if "clamp" in case.habits and name.endswith("clamped"):
                before, after = ([min(x, 1.0) for x in values] for values in (before, after))
            assert before == after, f"{name} changed before the refusal: {found['refusal']}"
    kind, message = seen[0]["refusal"]
    message = re.sub(r"^\w+ on .*?: ", "", message)
    return f"{kind}: " + re.sub(r"\d[\d.e+-]*", "N", message)[:90]


def assert_close(tolerance, actual, expected, what, floor=0.1):
    actual, expected = (
        torch.as_tensor(x, dtype=torch.float64).detach() for x in (actual, expected)
    )
    assert actual.shape == expected.shape, f"{what} is {actual.tolist()}, not {expected.tolist()}"
    error = float((actual - expected).norm()) / max(float(expected.norm()), floor)
    assert error <= tolerance, f"{what} is {error:.3g} off"


# The runner

Verdict = namedtuple("Verdict", "seed kind detail")  # "equal", "refused" or "failed"


def work(rank, cases, folder):
    """Rank 0 writes a line for each case. An exception or a hang ends the job."""
    group = dist.new_group(backend="gloo")  # apart from what a broken step leaves in flight
    gathered = partial(from_every_rank, group=group)

    with (folder / f"stderr{rank}").open("a") as stderr:
        os.dup2(stderr.fileno(), 2)
        faulthandler.enable(stderr)
        for case in cases:
            stderr.truncate(0)
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=stderr)
            with warnings.catch_warnings(action="ignore"):
                ranks = gathered(train(case, rank, gathered))
            if rank == 0:
                try:
                    reason = judge(case, ranks)
                    verdict = case.seed, "refused" if reason else "equal", reason
                except AssertionError as error:
                    verdict = case.seed, "failed", f"silent: {error}"
                with (folder / "verdicts").open("a") as file:
                    print(json.dumps(verdict), file=file)
        faulthandler.cancel_dump_traceback_later()


def run_job(cases):
    """The verdicts on cases with the same number of ranks, which are replaced when they die."""
    verdicts = []
    while rest := cases[len(verdicts) :]:
        with tempfile.TemporaryDirectory() as name:
            folder, outcomes, breach = Path(name), [], ""
            (folder / "verdicts").touch()
            limit = HANG_SECONDS * (len(rest) + 1)
            try:
                outcomes = rank_outcomes(
                    rest[0].ranks, work, rest, folder, timeout=limit, stop_on_error=True
                )
            except AssertionError as error:
                breach = f"a breach of NCCL's rules: {error}"
            done = [Verdict(*json.loads(x)) for x in (folder / "verdicts").read_text().splitlines()]
            logs = [file.read_text() for file in sorted(folder.glob("stderr*"))]
        if breach and done and len(rest) > 1:  # the log does not say in which case
            verdicts += [x for case in rest[: len(done) + 1] for x in run_job([case])]
        elif breach or len(done) < len(rest):
            verdicts += [] if breach else done
            seed = cases[len(verdicts)].seed
            verdicts.append(Verdict(seed, "failed", cause(outcomes, logs, breach)))
        else:
            verdicts += done
    return verdicts


def cause(outcomes, logs, breach):
    """One line, and then all that the ranks left."""
    errors = [x.error for x in outcomes if x.error]
    lines = [re.findall(r"^[\w.]+(?:Error|Exception)\b.*", x, re.M) or [x] for x in errors]
    # The peers of a dead rank report only that.
    own = [x[-1] for x in lines if not re.search("by peer|lost contact|RankTimeout", x[-1])]
    signs = {"Fatal Python error": "an abort", "Timeout (": "a hang"}
    died = [death for sign, death in signs.items() if sign in "".join(logs)]
    first = next(filter(None, [*own, *died, breach]), f"exits {[x.exit_code for x in outcomes]}")
    return "\n".join([first[:200], *errors, *logs, breach])


def run(seeds, jobs=2):
    cases = [case for case in map(draw, seeds) if HAS_ZERO or "ZeRO" not in case.engine]
    batches = []
    for ranks in (3, 2, 1):
        own = [case for case in cases if case.ranks == ranks]
        batches += [own[i : i + SEEDS_IN_A_JOB] for i in range(0, len(own), SEEDS_IN_A_JOB)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        return sorted(x for verdicts in pool.map(run_job, batches) for x in verdicts)


def report(verdicts):
    lines = []
    for seed, kind, detail in verdicts:
        if kind == "failed":
            lines += [f"failed {seed}: {detail.splitlines()[0]}", f"    {draw(seed)}"]
    reasons = Counter((x.detail, draw(x.seed).engine) for x in verdicts if x.kind == "refused")
    lines += [f"refused {n:4} {engine:16} {why}" for (why, engine), n in sorted(reasons.items())]
    for engine in (*SHARES, ""):
        kinds = Counter(x.kind for x in verdicts if engine in ("", draw(x.seed).engine))
        counts = (f"{kinds[kind]:5} {kind}" for kind in ("equal", "refused", "failed"))
        lines.append(f"{engine or 'all':16}{''.join(counts)}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--jobs", type=int, default=2, help="jobs of ranks that run side by side")
    arguments, start = parser.parse_args(), time.monotonic()
    verdicts = run(range(arguments.first, arguments.first + arguments.count), arguments.jobs)
    print(report(verdicts))
    print(f"{len(verdicts) / (time.monotonic() - start):.1f} cases a second")
    if len(verdicts) == 1:
        case = draw(verdicts[0].seed)
        print(case, *case.plan, verdicts[0].detail or "equal", sep="\n")
    return any(x.kind == "failed" for x in verdicts)


if __name__ == "__main__":
    sys.exit(main())
