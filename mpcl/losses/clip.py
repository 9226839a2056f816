"""CLIP's symmetric softmax loss."""

from numbers import Real

import torch
from torch import Tensor

from mpcl.comm import DEFAULT_TIMEOUT, GroupLike, all_max, all_sum
from mpcl.kernels import ExpSums, Slopes, compute_dtype, row_dots
from mpcl.losses.base import refuse
from mpcl.losses.call import Call, Solution
from mpcl.losses.inputs import Inputs, describe
from mpcl.losses.options import Folder, Options, number
from mpcl.losses.pairs import PairBlocks, PairedLoss
from mpcl.losses.pairwise import Softmax, solution_of


class ClipLoss(PairedLoss):
    """The softmax loss of CLIP over the global batch (Radford et al., 2021, arXiv:2103.00020).

    With S = logit_scale * images @ texts.T, and P the 0/1 matrix of positives,

        L = -[Σ P ∘ logsoftmax_rows(S) + Σ P ∘ logsoftmax_columns(S)] / (2 ΣP).

    P is the diagonal, plus the pairs with an equal image id or an equal text id.

    Args:
        duplicates: "positive", or "ignore" to take such pairs out of both softmaxes.
        label_smoothing: the share of each target that is spread over all its candidates.

    The other options are common to the losses: see docs/losses.md.

    Shapes:
        image_features, text_features: [rows, width]. Ranks may differ in rows.
        logit_scale: a number or a one-element tensor, already exponentiated.
        image_ids, text_ids: int64 [rows], each optional.

    Example:
        >>> features = torch.eye(2)
        >>> round(ClipLoss()(features, features, 1.0).item(), 4)  # log(1 + 1/e)
        0.3133
    """

    positional = ("image_features", "text_features", "logit_scale")

    def __init__(
        self,
        *,
        duplicates: str = "positive",
        label_smoothing: float = 0.0,
        group: GroupLike = None,
        exchange: str = "auto",
        grad_reduction: str = "mean",
        backend: str = "auto",
        handshake: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        on_nonfinite: str = "propagate",
        dump_dir: Folder = None,
        stats: bool = False,
    ) -> None:
        options = Options(
            group=group,
            exchange=exchange,
            grad_reduction=grad_reduction,
            backend=backend,
            handshake=handshake,
            timeout=timeout,
            on_nonfinite=on_nonfinite,
            dump_dir=dump_dir,
            stats=stats,
        )
        super().__init__(options, duplicates)
        self.label_smoothing = number("label_smoothing", label_smoothing, 0, 1)

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        *,
        image_ids: Tensor | None = None,
        text_ids: Tensor | None = None,
    ) -> Tensor:
        return self._run(
            image_features=image_features,
            text_features=text_features,
            logit_scale=logit_scale,
            image_ids=image_ids,
            text_ids=text_ids,
        )

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        inputs.terms["label_smoothing"] = self.label_smoothing

    def _solve(self, call: Call) -> Solution:
        images, total = call["image_features"], call.total("text_features")
        smoothing, origin = self.label_smoothing, self._origin(call)
        blocks = PairBlocks(
            call, self, self.options.stats or smoothing > 0, origin.expand(len(images))
        )
        buffers = self._gradient_buffers(call)
        kernel = self._kernel_type(call.inputs)(images, len(images) * total if buffers else 0)

        # Pass one: each tile adds to the sums of its rows and of its columns.
        row_sums = ExpSums.of_nothing(len(images), call.zero)
        column_sums = ExpSums.of_nothing(total, call.zero)
        column_logits = call.zero.new_zeros(total)
        for block, span, _ in blocks.visits():
            tally = blocks.tally._replace(
                column_kept_logits=column_logits[span] if smoothing else None
            )
            kernel.softmax_sums(block, row_sums, column_sums.part(span), tally)

        # Every rank learns O(N) numbers about all the columns. P is symmetric, so a column has
        # as many duplicates as its row.
        peak = all_max(call.peers, column_sums.peak.clone())
        shares = call.zero.new_zeros(4, total)
        shares[0], shares[1] = column_sums.total * (column_sums.peak - peak).exp(), column_logits
        shares[2, blocks.span], shares[3, blocks.span] = blocks.positives, blocks.duplicates
        column_total, column_logits, positives, duplicates = all_sum(call.peers, shares)

        own = blocks.span
        row_loss, row_own, row_slopes = self._direction(
            total, positives[own], duplicates[own], row_sums, blocks.kept_logits, origin
        )
        column_loss, column_own, column_slopes = self._direction(
            total, positives, duplicates, ExpSums(peak, column_total), column_logits, origin
        )
        loss = row_loss + column_loss[own]
        positive_count = call.zero + max(total, 1)
        if self.duplicates == "positive":
            # Both directions have a target of 1 - smoothing on each duplicate.
            gaps = blocks.duplicate_logits - blocks.duplicates * (blocks.positives - origin)
            loss -= 2 * (1 - smoothing) * gaps
            positive_count += duplicates.sum()

        # Pass two: each tile becomes the gradient of its logits, and then of the features.
        if buffers:
            owned, on_duplicates = row_own + column_own[own], -2 * (1 - smoothing)
            for block, span, sinks in blocks.visits(buffers):
                kernel.softmax_gradients(
                    block, row_slopes, column_slopes.part(span), owned, on_duplicates, sinks
                )
        solution = solution_of(call, loss.sum(), buffers, 2 * positive_count)
        solution.stats = blocks.stats() if self.options.stats else {}
        return solution

    def _origin(self, call: Call) -> Tensor:
        """What logits are measured from before they are summed, lest the sums cancel.

        It is about each row's own logit. Smoothing also sums columns, so it takes one for all.
        """
        has_ids = call.get("image_ids") is not None or call.get("text_ids") is not None
        if not (has_ids or self.label_smoothing):
            return call.zero
        dots = row_dots(call["image_features"], call["text_features"], call.zero.dtype)
        own_logits = call["logit_scale"] * dots
        if not self.label_smoothing:
            return own_logits
        return all_sum(call.peers, own_logits.sum() / max(call.total("text_features"), 1))

    def _direction(
        self,
        total: int,
        positive: Tensor,
        duplicates: Tensor,
        rest: ExpSums,
        rest_logits: Tensor,
        origin: Tensor,
    ) -> tuple[Tensor, Tensor, Slopes]:
        """One softmax per pair: its loss, its own logit's gradient, and the other logits' slopes.

        A row's targets T sum to its number of positives c. Measured from the pair's own logit s,
        its loss is c * (-log p) - Σ T ∘ (S - s), and its gradient is c * softmax(S) - T.
        """
        if self.duplicates == "positive":
            extra, candidates = duplicates, torch.full_like(duplicates, total)
        else:
            extra, candidates = torch.zeros_like(duplicates), total - duplicates
        count, softmax = 1 + extra, Softmax.of(positive, rest)
        loss, own_gradient = count * softmax.loss, extra - count * softmax.miss
        slopes = Slopes(rest.peak, softmax.slopes.log_weight + count.log())
        if self.label_smoothing:
            spread = self.label_smoothing * count / candidates
            loss -= spread * (rest_logits - (candidates - 1) * (positive - origin))
            own_gradient += self.label_smoothing - spread
            slopes = slopes._replace(offset=spread)
        return loss, own_gradient, slopes


def image_text_contrastive_loss(
    image_feat: Tensor,
    text_feat: Tensor,
    temperature: Tensor | float,
    image_id: Tensor | None = None,
    text_id: Tensor | None = None,
    *,
    group: GroupLike = None,
    exchange: str = "auto",
    grad_reduction: str = "mean",
    backend: str = "auto",
    handshake: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    on_nonfinite: str = "propagate",
    dump_dir: Folder = None,
) -> Tensor:
    """ALBEF's form of `ClipLoss` (Li et al., 2021, arXiv:2107.07651): S = images @ texts.T / τ.

    It returns the loss itself, not the world size times the loss.

    Shapes:
        image_feat, text_feat: [rows, width]. image_id, text_id: int64 [rows] or [rows, 1].

    Example:
        >>> features = torch.eye(2)
        >>> round(image_text_contrastive_loss(features, features, 0.5).item(), 4)
        0.1269
    """
    try:
        loss = ClipLoss(
            group=group,
            exchange=exchange,
            grad_reduction=grad_reduction,
            backend=backend,
            handshake=handshake,
            timeout=timeout,
            on_nonfinite=on_nonfinite,
            dump_dir=dump_dir,
        )
        scale = _reciprocal(temperature, image_feat)
    except ValueError as error:
        refuse("image_text_contrastive_loss", error, group, handshake)
    image_ids, text_ids = (
        ids.squeeze(1) if isinstance(ids, Tensor) and ids.ndim == 2 else ids
        for ids in (image_id, text_id)
    )
    return loss(image_feat, text_feat, scale, image_ids=image_ids, text_ids=text_ids)


def _reciprocal(temperature: Tensor | float, features: Tensor) -> Tensor | float:
    if isinstance(temperature, Tensor) and temperature.numel() == 1:
        dtype = compute_dtype(getattr(features, "dtype", temperature.dtype))
        wide = temperature.to(torch.promote_types(dtype, temperature.dtype))
        # An infinite temperature is a non-finite input too, though its reciprocal is 0.
        return 1 / wide + 0 * wide.detach()
    if isinstance(temperature, Real) and temperature != 0:
        return 1 / float(temperature) + 0 * float(temperature)
    found = repr(temperature) if isinstance(temperature, Real) else describe(temperature)
    raise ValueError(f"temperature must be a non-zero number or a one-element tensor; got {found}.")
