"""The losses over `reduce_pairs`, and a user's own, as cases of the layout tests."""

from dataclasses import dataclass

import torch

import mpcl
from mpcl.losses import reference
from tests.harness.batches import FORMULAS
from tests.layouts.table import Case


def info_nce(queries, passages, logit_scale):
    log_z = mpcl.reduce_pairs(lambda q, p, s: s * q @ p.T, queries, passages, logit_scale)
    return mpcl.global_mean(log_z - logit_scale * (queries * passages).sum(1))


@dataclass(frozen=True, repr=False)
class FormulaCase(Case):
    def loss(self):
        return mpcl.whole_batch(info_nce) if self.name == "own" else super().loss()

    def arguments(self, a, b, scale, bias, ids):
        a, given = a + bias, (ids[:, None] * torch.tensor([0.7, 1.9, 4.3]).double()).sin().to(a)
        if self.name == "NTXentLoss":
            return {"view_a": a, "view_b": b, "logit_scale": scale}
        if self.name == "DistillClipLoss":
            teacher = {"teacher_image_features": given, "teacher_text_features": given.flip(1)}
            student = {"image_features": a, "text_features": b, "logit_scale": scale}
            return student | teacher | {"teacher_logit_scale": 2.0}
        arguments = {"queries": a, "passages": b, "logit_scale": scale}
        if self.name == "GistLoss":
            return arguments | {"guide_queries": given, "guide_passages": given.flip(1)}
        if self.name == "LateInteractionLoss":
            tokens = {"queries": a.unflatten(1, (3, 2)), "passages": b.unflatten(1, (3, 2))}
            return arguments | tokens | {"passage_mask": given > -0.5}
        return arguments

    def dense(self):
        function = FORMULAS.get(self.name, reference.retrieval_loss)
        return lambda **arguments: function(**arguments, **self.options)


_DIRECTIONS = {"directions": ("query_to_doc", "doc_to_doc"), "hardness_mode": "all_negatives"}
FORMULA_CASES = [
    FormulaCase("own"),
    FormulaCase("RetrievalLoss", _DIRECTIONS | {"hardness_strength": 1.0}, keeps=(1,)),
    FormulaCase("GistLoss", {"margin": -0.05}),
    FormulaCase("DistillClipLoss", keeps=("all",)),
    FormulaCase("LateInteractionLoss"),
    FormulaCase("NTXentLoss"),
]
