"""SigLIP's pairwise sigmoid loss."""

import torch
from torch import Tensor

from mpcl.comm import DEFAULT_TIMEOUT, GroupLike
from mpcl.kernels import Tally
from mpcl.losses.base import Arguments, Scorer
from mpcl.losses.call import Call, Solution
from mpcl.losses.once import RowScorer, open_without_rows
from mpcl.losses.options import Folder, Options
from mpcl.losses.pairs import PairBlocks, PairedLoss, text_columns
from mpcl.losses.pairwise import solution_of


class SigLipLoss(PairedLoss):
    """The sigmoid loss of SigLIP over the global batch (Zhai et al., 2023, arXiv:2303.15343).

    With N pairs, S = logit_scale * images @ texts.T, and Y = +1 on positives and -1 elsewhere,

        L = Σ softplus(-Y ∘ (S + logit_bias)) / N.

    The positives are the diagonal, plus the pairs with an equal image id or an equal text id.

    Args:
        duplicates: "positive", or "ignore" to leave such pairs out of the sum.

    The other options are common to the losses: see docs/losses.md.

    Shapes:
        image_features, text_features: [rows, width]. Ranks may differ in rows.
        logit_scale (already exponentiated), logit_bias: numbers or one-element tensors.
        image_ids, text_ids: int64 [rows], each optional.

    Example:
        >>> features = torch.eye(2)
        >>> round(SigLipLoss()(features, features, 10.0, -10.0).item(), 4)  # about log 2
        0.6932
    """

    positional = ("image_features", "text_features", "logit_scale", "logit_bias")

    def __init__(
        self,
        *,
        duplicates: str = "positive",
        group: GroupLike = None,
        exchange: str = "bidir",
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

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float,
        *,
        image_ids: Tensor | None = None,
        text_ids: Tensor | None = None,
    ) -> Tensor:
        return self._run(
            image_features=image_features,
            text_features=text_features,
            logit_scale=logit_scale,
            logit_bias=logit_bias,
            image_ids=image_ids,
            text_ids=text_ids,
        )

    def rows_stand_alone(self) -> bool:
        return True

    def scorer(self, others: Arguments) -> Scorer:
        given = {"image_ids": None, "text_ids": None, **others}
        call = open_without_rows(self, given, len(others["text_features"]))
        per_pair = ("image_features", "text_features", "image_ids", "text_ids")
        remedy = "Pass one image for each of the rank's texts, in their order."
        return RowScorer(
            self, call, text_columns(call), lambda rows: dict.fromkeys(per_pair, rows), remedy
        )

    def _solve(self, call: Call) -> Solution:
        blocks = PairBlocks(call, self, tally_kept=self.options.stats)
        buffers = self._gradient_buffers(call)
        kernel = self._kernel_type(call.inputs)(call["image_features"])
        tally = blocks.tally if self.options.stats else Tally()
        learns = bool(buffers) or call.learns("logit_bias")

        # Each logit's term stands alone, so one pass gives the loss and the gradient.
        sums = [
            kernel.sigmoid(block, call["logit_bias"], tally, sinks if learns else None)
            for block, _, sinks in blocks.visits(buffers)
        ]
        loss, bias_gradient = torch.stack(sums).sum(0)

        pairs = max(call.total("image_features"), 1)
        solution = solution_of(call, loss, buffers, pairs)
        solution.scalar_gradients["logit_bias"] = bias_gradient / pairs
        solution.stats = blocks.stats() if self.options.stats else {}
        return solution
