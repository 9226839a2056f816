"""Who takes part in a measurement: mpcl, the bare matmuls, the dense definition and the peers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mpcl
from mpcl.comm import EXCHANGES, Peers
from mpcl.kernels import Grads, Operand, choose_route, compute_dtype
from mpcl.tools.bench import libraries
from mpcl.tools.bench.cases import FEATURES, SWAV, Arguments, Case

FAMILIES = (
    "mpcl",
    "five-line",
    "matmuls",
    "dense",
    "plain",
    "textbook",
    "open_clip",
    *libraries.ON_GPU,
)
_CHUNK_ROWS = 1024
# The bare matmuls work on squares of this side, where they are at their fastest.
_CPU_SIDE, _GPU_SIDE = 2048, 8192

# Returns the loss and the features' gradients, or None if it computes no loss.
Step = Callable[[], tuple[Tensor, Arguments] | None]


class Contender(NamedTuple):
    """`prepare` takes this rank's arguments and the global batch's, and does no timed work."""

    name: str
    prepare: Callable[[Arguments, Arguments], Step]
    holds_all_logits: bool = False
    compiles: bool = False

    @property
    def family(self) -> str:
        return self.name.split()[0]


def line_up(case: Case, peers: Peers, device: torch.device) -> Iterator[Contender]:
    """mpcl comes first."""
    if peers.size > 1 and case.family != "swav":
        for exchange in EXCHANGES[1:]:
            yield Contender(f"mpcl {exchange}", _training(case.loss(exchange=exchange)))
    else:
        yield Contender("mpcl", _training(case.loss()))
    is_fused = case.family not in ("swav", "late-interaction")
    if device.type == "cuda" and is_fused:
        yield Contender("mpcl torch", _training(case.loss(backend="torch")))
    if case.passages_per_query == 1:
        yield Contender("five-line", _training(five_line_info_nce))
        if peers.size == 1:
            yield Contender("plain", _training(plain_info_nce), holds_all_logits=True)
    if is_fused and not case.options.get("all_pairs"):
        yield Contender("matmuls", _three_matmuls)
    if peers.size == 1:
        yield Contender("dense", _training(case.dense), holds_all_logits=True)
    if peers.size == 1 and case.family == "swav":
        yield Contender("textbook", _training(textbook_swav), holds_all_logits=True)
    if case.family in ("clip", "siglip") and not case.has_ids:
        if peers.size == 1:
            plain = plain_clip if case.family == "clip" else plain_siglip
            yield Contender("plain", _training(plain), holds_all_logits=True)
        yield from _open_clip(case, peers)
        if peers.size == 1 and device.type == "cuda":
            for name, (module, family, loss) in libraries.ON_GPU.items():
                if family == case.family and libraries.is_installed(module):
                    yield Contender(name, _training(loss))


def five_line_info_nce(queries: Tensor, passages: Tensor, logit_scale: Tensor) -> Tensor:
    """As a user writes it."""
    log_z = mpcl.reduce_pairs(lambda q, p, s: s * q @ p.T, queries, passages, logit_scale)
    return mpcl.global_mean(log_z - logit_scale * (queries * passages).sum(1))


def plain_info_nce(queries: Tensor, passages: Tensor, logit_scale: Tensor) -> Tensor:
    labels = torch.arange(len(queries), device=queries.device)
    return F.cross_entropy(logit_scale * queries @ passages.T, labels)


def plain_clip(image_features: Tensor, text_features: Tensor, logit_scale: Tensor) -> Tensor:
    """open_clip's formula: a product and a cross-entropy each way, in the features' dtype."""
    labels = torch.arange(len(image_features), device=image_features.device)
    both = ((image_features, text_features), (text_features, image_features))
    first, second = (F.cross_entropy(logit_scale * a @ b.T, labels) for a, b in both)
    return (first + second) / 2


def plain_siglip(
    image_features: Tensor, text_features: Tensor, logit_scale: Tensor, logit_bias: Tensor
) -> Tensor:
    """open_clip's formula, in the features' dtype."""
    logits = logit_scale * image_features @ text_features.T + logit_bias
    signs = torch.full_like(logits, -1).fill_diagonal_(1)
    return -F.logsigmoid(signs * logits).sum() / len(logits)


def textbook_swav(scores: Tensor) -> Tensor:
    """SwAV as its paper's pseudocode has it.

    The matrix is rescaled at each iteration, and each pair of crops takes its own log-softmax.
    """
    crops, terms = scores.chunk(SWAV["num_crops"]), []
    for assigned in SWAV["crops_for_assign"]:
        plan = (crops[assigned].detach().float() / SWAV["epsilon"]).exp()
        plan /= plan.sum()
        for _ in range(SWAV["sinkhorn_iters"]):
            for dim in (0, 1):
                plan /= plan.sum(dim, keepdim=True) * plan.shape[1 - dim]
        plan *= len(plan)
        for crop in (*crops[:assigned], *crops[assigned + 1 :]):
            terms.append(-(plan * F.log_softmax(crop / SWAV["temperature"], 1)).sum(1).mean())
    return torch.stack(terms).mean()


def _open_clip(case: Case, peers: Peers) -> Iterator[Contender]:
    if not libraries.is_installed("open_clip"):
        return

    def mode(name: str, compiles: bool = False, **options: object) -> Contender:
        def prepare(own: Arguments, everyone: Arguments) -> Step:
            module, place = libraries.open_clip(), {"rank": peers.rank, "world_size": peers.size}
            if case.family == "clip":  # the options that give the whole batch's gradient
                loss = module.ClipLoss(local_loss=True, gather_with_grad=True, **place)
            else:
                loss = module.SigLipLoss(**place, **options)
            return _training(torch.compile(loss, dynamic=False) if compiles else loss)(
                own, everyone
            )

        return Contender(f"open_clip {name}", prepare, "chunk_size" not in options, compiles)

    yield mode("eager")
    if case.family == "siglip":
        yield mode("chunked", chunk_size=_CHUNK_ROWS)
        if peers.size > 1:
            yield mode("bidir", dist_impl="bidir")
    yield mode("compiled", compiles=True)


def _training(loss: Callable[..., Tensor]) -> Callable[[Arguments, Arguments], Step]:
    def prepare(own: Arguments, _: Arguments) -> Step:
        learning = {name: x for name, x in own.items() if x.requires_grad}

        def step() -> tuple[Tensor, Arguments]:
            value = loss(**own)
            found = torch.autograd.grad(value, list(learning.values()), allow_unused=True)
            gradients = zip(learning, found, strict=True)
            return value.detach(), {name: x for name, x in gradients if name in FEATURES}

        return step

    return prepare


def _three_matmuls(own: Arguments, everyone: Arguments) -> Step:
    """The logits and both gradients' products, with nothing in between and nothing to allocate."""
    first, second = (name for name in own if name in FEATURES)
    a, b = own[first].detach(), everyone[second]
    side = _CPU_SIDE if a.is_cpu else _GPU_SIDE
    if a.is_cpu:
        a, b = a.to(compute_dtype(a.dtype)), b.to(compute_dtype(b.dtype))
    # On a GPU the bar is cuBLAS in the inputs' own dtype, which is what float64's route leaves be.
    route = choose_route(a.device, a.dtype if a.is_cpu else torch.float64)
    a_tiles, b_tiles = a.split(side), b.split(side)
    logits = a.new_zeros(len(a_tiles[0]) * len(b_tiles[0]))
    grad_a, grad_b, whole = torch.zeros_like(a_tiles[0]), torch.zeros_like(b_tiles[0]), slice(None)

    def step() -> None:
        for rows in a_tiles:
            for columns in b_tiles:
                out = logits[: len(rows) * len(columns)].view(len(rows), -1)
                dots, grads = (
                    route.dots(rows, columns, out),
                    Grads(grad_a[: len(rows)], grad_b[: len(columns)]),
                )
                route.backpropagate(dots, Operand(rows), Operand(columns), whole, whole, grads)

    return step
