"""CLIP with a teacher's softmaxes as further targets."""

import math
from typing import Any, NamedTuple, Unpack

from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.kernels import dots
from mpcl.losses.common.base import Options
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, FormulaLoss, Term
from mpcl.losses.common.inputs import Features, Inputs, Scalar, check_same_rows
from mpcl.validation import number


class _Batch(NamedTuple):
    images: Features
    texts: Features
    scale: Scalar
    teacher_images: Tensor
    teacher_texts: Tensor
    teacher_scale: Tensor


class DistillClipLoss(FormulaLoss[_Batch]):
    """Trains CLIP from a teacher. It is the weighted sum of open_clip's two distillation terms.

    With `S` the student's logits and `T` the teacher's, and means over rows and both directions,

        L = contrastive_weight * ClipLoss - distill_weight * mean Σ softmax(T) ∘ logsoftmax(S).

    Args:
        contrastive_weight: The weight of the student's own CLIP loss.
        distill_weight: The weight of the cross-entropy with the teacher's softmax.
        **options: The [common options][Options].

    Examples:
        >>> x = torch.eye(2)  # a sure teacher's targets are the labels
        >>> mpcl.DistillClipLoss()(x, x, 1.0, x, x, 100.0)  # 2 log(1 + 1/e)
        tensor(0.6265)
    """

    positional = (
        *("image_features", "text_features", "logit_scale"),
        *("teacher_image_features", "teacher_text_features", "teacher_logit_scale"),
    )
    shared = ("logit_scale", "teacher_logit_scale")

    def __init__(
        self,
        *,
        contrastive_weight: float = 1.0,
        distill_weight: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.contrastive_weight = number("contrastive_weight", contrastive_weight, 0)
        self.distill_weight = number("distill_weight", distill_weight, 0)

    @never_compiled
    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        teacher_image_features: Tensor,
        teacher_text_features: Tensor,
        teacher_logit_scale: Tensor | float,
    ) -> Tensor:
        """Return the loss of all ranks' pairs, as a scalar. The teacher gets no gradient.

        Args:
            image_features: The student's images, `[rows, width]`. Ranks may differ in their rows.
            text_features: The student's texts, `[rows, width]`.
            logit_scale: The student's multiplier, as a number or a one-element tensor.
            teacher_image_features: The teacher's images, `[rows, teacher's width]`.
            teacher_text_features: The teacher's texts, `[rows, teacher's width]`.
            teacher_logit_scale: The teacher's multiplier, as a number or a one-element tensor.
        """
        teacher = teacher_image_features, teacher_text_features, teacher_logit_scale
        return self.run(image_features, text_features, logit_scale, *teacher)

    def _formula(self, formula: Formula, batch: _Batch) -> Share:
        a, b, scale = formula.leaves(batch.images, batch.texts, batch.scale)
        positive, counts = scale * (a * b).sum(1), batch.images.counts
        pair = {"index": formula.index(batch.images), "positive": positive}
        images = pair | {"x": a, "teacher": batch.teacher_images}
        texts = pair | {"x": b, "teacher": batch.teacher_texts}

        def negatives(row: Any, column: Any, scale: Tensor) -> Tensor:
            logits = scale * formula.dots(row["x"], column["x"])
            return logits.masked_fill_(row["index"][:, None] == column["index"], -math.inf)

        def teacher(row: Any, column: Any, _: Tensor) -> Tensor:
            return batch.teacher_scale * dots(row["teacher"], column["teacher"]).to(scale.dtype)

        def expected_excess(row: Any, column: Any, scale: Tensor) -> Tensor:
            """softmax(T) ∘ (S - positive), whose sum turns the label's loss into the teacher's."""
            s, t = scale * formula.dots(row["x"], column["x"]), teacher(row, column, scale)
            of_rows = (t - row["teacher_lse"][:, None]).exp_() * (s - row["positive"][:, None])
            return of_rows + (t - column["teacher_lse"]).exp_() * (s - column["positive"])

        contrastive = 0 * positive
        for rows, columns in ((images, texts), (texts, images)):
            of_student = Term(
                negatives, _only(rows, "x", "index"), _only(columns, "x", "index"), counts
            )
            of_teacher = Term(teacher, _only(rows, "teacher"), _only(columns, "teacher"), counts)
            contrastive = contrastive + formula.cross_entropy(positive, [of_student], scale)
            rows["teacher_lse"] = formula.reduce(of_teacher, batch.teacher_scale)
        distill = contrastive - formula.reduce(
            Term(expected_excess, images, texts, counts), scale, "sum"
        )
        if self.options["stats"]:
            for name, x in (("contrastive_loss", contrastive), ("distill_loss", distill)):
                formula.stats[name] = x.detach().sum(), 2 * len(x)
        losses = self.contrastive_weight * contrastive + self.distill_weight * distill
        return formula.share(losses, 2 * counts.total)

    def _check(self, inputs: Inputs, images: Any, texts: Any, scale: Any, *teacher: Any) -> _Batch:
        inputs.settings["the weights"] = self.contrastive_weight, self.distill_weight
        a, b = inputs.features(image_features=images, text_features=texts)
        check_same_rows("image_features", images, "text_features", texts)
        teacher_a, teacher_b = inputs.constant_features(
            teacher_image_features=teacher[0], teacher_text_features=teacher[1]
        )
        teacher_scale = teacher[2].detach() if isinstance(teacher[2], Tensor) else teacher[2]
        teacher_scale = inputs.scalar("teacher_logit_scale", teacher_scale).value
        return _Batch(
            a, b, inputs.scalar("logit_scale", scale), teacher_a, teacher_b, teacher_scale
        )


def _only(side: dict[str, Tensor], *names: str) -> dict[str, Tensor]:
    """A term's columns travel, so they hold only what it reads."""
    return {name: side[name] for name in names}
