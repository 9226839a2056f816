"""Every loss that sentence-transformers ships, and users' own, on two ranks with accumulation.

Each must equal itself on the whole window, in one float64 process, over two optimizer steps.
"""

import copy
import inspect
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sentence_transformers import util
from sentence_transformers.multi_vector_encoder import losses as multi
from sentence_transformers.multi_vector_encoder import scoring
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from sentence_transformers.sentence_transformer import losses as dense
from sentence_transformers.sparse_encoder import losses as sparse
from sentence_transformers.sparse_encoder.callbacks.splade_callbacks import (
    SpladeRegularizerWeightSchedulerCallback,
)
from torch import nn

from mpcl.integrations import sentence_transformers as ours
from mpcl.step import patched
from tests.harness.compare import assert_equal
from tests.trainers.encoders import (
    LR,
    WIDTH,
    Encoders,
    check_update,
    columns,
    logged,
    make_trainer,
    train,
    whole_loss,
)
from tests.trainers.layouts import DDP, LAYOUTS

_draw = torch.rand(12, WIDTH, generator=torch.Generator().manual_seed(0))
ONE, PAIRS, TRIPLETS = columns(1), columns(2), columns(3)
SCORED, BINARY = columns(2, _draw[:, 0]), columns(2, torch.arange(12) % 2)
CLASSES, TARGETS = columns(1, torch.arange(12) // 2 % 3), columns(2, _draw)
MARGINS, RANKED = columns(3, _draw[:, 0]), columns(3, _draw[:, :2])
DIMS, SMALL = [WIDTH, 6], {"mini_batch_size": 3}


@dataclass
class Case:
    make: Any
    data: Any
    kind: str = "dense"
    # Why it runs batch by batch, if it does.
    obstacle: str = ""


def guide_of(model):
    guide = copy.deepcopy(model)
    guide[0].auto_model.embeddings.word_embeddings.weight.data.neg_()
    return guide


def ranking(model):
    return dense.MultipleNegativesRankingLoss(model, scale=5)


def cached(model, **options):
    return dense.CachedMultipleNegativesRankingLoss(model, scale=5, **SMALL, **options)


def gist(kind, **options):
    return lambda x: kind(x, guide_of(x), temperature=0.2, margin=-0.02, **options)


def splade(inner, kind=sparse.SpladeLoss, **options):
    return lambda x: kind(x, inner(x), 0.02, 0.03, **options)


def decoding(model):
    loss = dense.DenoisingAutoEncoderLoss(model)
    loss.decoder.eval()
    return loss


def pooled(inner):
    poolings = [None, HierarchicalTokenPooling(pool_factor=2)]
    return lambda x: multi.MultiVectorTokenPoolingLoss(x, inner(x), poolings)


def cached_late(model):
    return multi.CachedMultiVectorMultipleNegativesRankingLoss(model, **SMALL)


late = multi.MultiVectorMultipleNegativesRankingLoss
HARD = {"directions": ("query_to_doc", "doc_to_doc"), "similarity_fct": util.dot_score}
HARD |= {"hardness_mode": "all_negatives", "hardness_strength": 0.5, "scale": 0.5}
THEIRS = [
    Case(ranking, TRIPLETS),
    Case(lambda x: dense.MultipleNegativesRankingLoss(x, **HARD), TRIPLETS),
    Case(dense.MultipleNegativesSymmetricRankingLoss, PAIRS),
    Case(cached, TRIPLETS),
    Case(dense.CachedMultipleNegativesSymmetricRankingLoss, PAIRS),
    Case(gist(dense.GISTEmbedLoss), TRIPLETS),
    Case(gist(dense.CachedGISTEmbedLoss, **SMALL), TRIPLETS),
    Case(dense.CoSENTLoss, SCORED),
    Case(dense.AnglELoss, SCORED),
    Case(lambda x: dense.CosineSimilarityLoss(x, lambda a, b: (a - b).square().mean()), SCORED),
    Case(dense.ContrastiveLoss, BINARY),
    Case(dense.OnlineContrastiveLoss, BINARY),
    Case(lambda x: dense.SoftmaxLoss(x, WIDTH, 2), BINARY),
    Case(dense.TripletLoss, TRIPLETS),
    Case(dense.BatchAllTripletLoss, CLASSES),
    Case(dense.BatchHardTripletLoss, CLASSES),
    Case(dense.BatchHardSoftMarginTripletLoss, CLASSES),
    Case(dense.BatchSemiHardTripletLoss, CLASSES),
    Case(lambda x: dense.MegaBatchMarginLoss(x, **SMALL), PAIRS),
    Case(dense.MarginMSELoss, MARGINS),
    Case(dense.DistillKLDivLoss, RANKED),
    Case(dense.MSELoss, TARGETS),
    Case(lambda x: dense.EmbedDistillLoss(x, projection_dim=WIDTH), TARGETS),
    Case(dense.GlobalOrthogonalRegularizationLoss, PAIRS),
    Case(lambda x: dense.MatryoshkaLoss(x, cached(x), DIMS, [1, 0.5]), TRIPLETS),
    Case(lambda x: dense.MatryoshkaLoss(x, dense.CoSENTLoss(x), DIMS), SCORED),
    Case(lambda x: dense.AdaptiveLayerLoss(x, dense.CoSENTLoss(x), -1), SCORED),
    Case(lambda x: dense.Matryoshka2dLoss(x, ranking(x), DIMS, None, -1, -1), TRIPLETS),
    Case(dense.ContrastiveTensionLoss, BINARY, obstacle="trains a second model"),
    Case(dense.ContrastiveTensionLossInBatchNegatives, ONE, obstacle="trains a second model"),
    Case(decoding, PAIRS, obstacle="trains a BertLMHeadModel"),
    Case(splade(sparse.SparseMultipleNegativesRankingLoss), TRIPLETS, "splade"),
    Case(
        splade(sparse.SparseMultipleNegativesRankingLoss, sparse.CachedSpladeLoss, **SMALL),
        TRIPLETS,
        "splade",
    ),
    Case(splade(sparse.SparseCoSENTLoss), SCORED, "splade"),
    Case(splade(sparse.SparseAnglELoss), SCORED, "splade"),
    Case(
        splade(lambda x: sparse.SparseCosineSimilarityLoss(x, lambda a, b: (a - b).abs().mean())),
        SCORED,
        "splade",
    ),
    Case(splade(sparse.SparseTripletLoss), TRIPLETS, "splade"),
    Case(splade(sparse.SparseMarginMSELoss), MARGINS, "splade"),
    Case(splade(sparse.SparseDistillKLDivLoss), RANKED, "splade"),
    Case(sparse.SparseMSELoss, columns(1, _draw.repeat(1, 2)), "csr"),
    Case(sparse.CSRLoss, PAIRS, "csr"),
    Case(late, TRIPLETS, "multi-vector"),
    Case(lambda x: late(x, similarity_fct=scoring.mean_colbert_scores), PAIRS, "multi-vector"),
    Case(cached_late, TRIPLETS, "multi-vector"),
    Case(multi.MultiVectorMarginMSELoss, MARGINS, "multi-vector"),
    Case(lambda x: multi.MultiVectorDistillKLDivLoss(x, **SMALL), RANKED, "multi-vector"),
]
if hasattr(multi, "MultiVectorTokenPoolingLoss"):  # 6.0 has neither of these losses
    THEIRS += [
        Case(lambda x: multi.MultiVectorMatryoshkaLoss(x, late(x), [8, 4]), PAIRS, "multi-vector"),
        Case(pooled(late), TRIPLETS, "multi-vector"),
        Case(pooled(cached_late), PAIRS, "multi-vector"),
    ]


class Own(nn.Module):
    """A user's loss, from a function of (itself, the columns' features, the labels)."""

    def __init__(self, model, function, **parts):
        super().__init__()
        self.model, self.function, self.calls = model, function, 0
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, features, labels):
        self.calls += 1
        return self.function(self, features, labels)

    def embed(self, features):
        return self.model(features)["sentence_embedding"]


def own(function, **parts):
    return lambda x: Own(x, function, **{name: make(x) for name, make in parts.items()})


def info_nce(a, b):
    return F.cross_entropy(5 * util.cos_sim(a, b), torch.arange(len(a)))


def regularised(self, features, labels):
    return {"ranking": self.ranking(features, labels), **self.spread(features, labels)}


def with_tokens_and_a_schedule(self, features, _):
    a, b = (self.model(x) for x in features)
    mask = features[0]["attention_mask"][..., None] * (features[0]["input_ids"][..., None] != 5)
    tokens = (a["token_embeddings"] * mask).square().mean(2).sum() / mask.sum()
    return self.calls * tokens + info_nce(a["sentence_embedding"], b["sentence_embedding"])


def with_a_bank_and_padded_tokens(self, features, _):
    self.bank.calls.append(None)
    a = self.embed(features[0]) + self.embed(features[0])
    b = self.model(features[1])["token_embeddings"].mean(1)
    value = info_nce(a, torch.cat([b, *self.bank.rows])) * len(self.bank.calls)
    self.bank.rows.append(b.detach())
    return value


def distilling(self, features, _):
    with torch.no_grad():
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.data = old.data.lerp(new, 0.3)
        target = util.cos_sim(*(self.teacher(dict(x))["sentence_embedding"] for x in features))
    views = [self.embed(x) + self.embed(x) for x in features]  # which takes a second attempt
    return F.mse_loss(util.cos_sim(*views), target)


def always_gathering(self, features, _):
    total = self.embed(features[0]).detach().sum()
    dist.all_reduce(total)
    return info_nce(*map(self.embed, features)) + 0 * total


def gathering_if_distributed(self, features, _):
    a, b = map(self.embed, features)
    return info_nce(a, torch.cat(dist.nn.all_gather(b)) if dist.is_initialized() else b)


def masking_tokens(self, features, _):
    first = features[0] | {"input_ids": features[0]["input_ids"].clamp(max=12)}
    return info_nce(self.embed(first), self.embed(features[1]))


def decaying(self, features, _):
    weight = self.model[0].auto_model.embeddings.word_embeddings.weight
    return info_nce(*map(self.embed, features)) + 0.01 * weight.square().sum()


def with_a_still_teacher(self, features, _):
    assert self.model.training  # an abandoned attempt has not left it as below
    self.model.eval()
    target = self.embed(dict(features[1])).detach()
    self.model.train()
    return info_nce(self.embed(features[0]), target)


class Squared(ours.CachedMultipleNegativesRankingLoss):
    def calculate_loss(self, reps, labels=None, *, with_backward=False):
        value = super().calculate_loss(reps, labels).square()
        if with_backward:
            value.backward()
        return value.detach()


def with_learned_scale(model):
    loss = ranking(model)
    loss.scale = nn.Parameter(torch.rand(()) + 3)
    return loss


SPREAD = dense.GlobalOrthogonalRegularizationLoss
USERS = [
    Case(own(regularised, ranking=cached, spread=SPREAD), TRIPLETS),
    Case(lambda x: cached(x, similarity_fct=util.euclidean_sim, gather_across_devices=True), PAIRS),
    Case(lambda x: Squared(x, **SMALL), PAIRS),
    Case(with_learned_scale, PAIRS),
    Case(own(with_tokens_and_a_schedule), PAIRS),
    Case(
        own(with_a_bank_and_padded_tokens, bank=lambda _: SimpleNamespace(calls=[], rows=[])), PAIRS
    ),
    Case(own(distilling, teacher=guide_of), PAIRS),
    Case(own(gathering_if_distributed), PAIRS),
    Case(own(masking_tokens), PAIRS, obstacle="changes the model's input input_ids"),
    Case(own(always_gathering), PAIRS, obstacle="communicates"),
    Case(own(decaying), PAIRS, obstacle="uses the model's parameters"),
    Case(own(with_a_still_teacher), PAIRS, obstacle="changes the model between its calls"),
]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return Encoders(tmp_path_factory.mktemp("encoders"))


def run_case(layout, case, encoders, folder):
    """The second window has three rows, so that one rank's batch is short."""
    model, data = encoders[case.kind], case.data.select(range(11))
    torch.manual_seed(dist.get_rank() if layout.ranks > 1 else 0)
    loss = case.make(model)
    torch.manual_seed(0)
    one = case.make(encoders[case.kind]).double()
    start = {name: p.detach().clone() for name, p in one.named_parameters()}
    trainer = make_trainer(layout, folder, model, loss, data, eval_dataset=data.select(range(3)))
    trainer.remove_callback(SpladeRegularizerWeightSchedulerCallback)
    assert getattr(model[0], "track_media_counts", True)  # which 6.0 needs to cut images by row
    said = train(trainer)
    assert len(said) == bool(case.obstacle) and all(case.obstacle in x for x in said), said

    def of_window(rows):
        size = 4 // layout.ranks if case.obstacle else len(rows)
        batches = [data.select(rows[i : i + size]) for i in range(0, len(rows), size)]
        with patched(dist, "is_initialized", lambda: False):
            return [whole_loss(trainer, one, x) * len(x) / len(rows) for x in batches]

    optimizer, values = torch.optim.SGD(one.parameters(), LR), []
    one.train()
    for rows in (range(8), range(8, 11)):
        optimizer.zero_grad()
        values.append(sum(of_window(rows)))
        values[-1].backward()
        optimizer.step()
    assert_equal(logged(trainer), [x.item() for x in values], 1e-4, "the loss")
    weights = layout.weights(loss)  # ZeRO has none for a teacher
    weights = {
        name: p if weights[name] is None else weights[name] for name, p in loss.named_parameters()
    }
    check_update(weights, dict(one.named_parameters()), start)
    if not case.obstacle:
        with torch.no_grad():
            assert_equal(trainer.evaluate()["eval_loss"], of_window(range(3))[0].item(), 1e-4)


def run_cases(layout, cases, encoders, folder):
    def work(_):
        for number, case in enumerate(cases):
            try:
                run_case(layout, case, encoders, folder)
            except Exception as error:
                error.add_note(f"in case {number}, {type(case.make(encoders[case.kind])).__name__}")
                raise

    layout.run(work)


def test_the_cases_hold_every_loss_and_the_manual_those_that_run_batch_by_batch(encoders):
    shipped = [x for package in (dense, sparse, multi) for x in vars(package).values()]
    shipped = {x for x in shipped if inspect.isclass(x) and issubclass(x, nn.Module)}
    made = [(case, case.make(encoders[case.kind])) for case in THEIRS]
    assert shipped <= {type(x) for _, loss in made for x in loss.modules()}
    manual = Path(__file__).parents[2].joinpath("docs/hugging-face.md").read_text()
    assert all(f"`{type(loss).__name__}`" in manual for case, loss in made if case.obstacle)


@pytest.mark.parametrize("cases", [THEIRS, USERS], ids=["theirs", "users"])
def test_each_loss_equals_itself_on_the_whole_window(cases, encoders, tmp_path):
    run_cases(DDP, cases, encoders, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS[2:], ids=lambda layout: layout.name)
def test_each_way_of_running_a_loss_under_sharding(layout, encoders, tmp_path):
    cases = [
        Case(lambda x: cached(x, mini_batch_num_tokens=12), TRIPLETS),
        Case(gist(dense.GISTEmbedLoss), PAIRS),
        Case(lambda x: dense.Matryoshka2dLoss(x, dense.CoSENTLoss(x), DIMS, None, -1, -1), SCORED),
        Case(
            splade(sparse.SparseTripletLoss, sparse.CachedSpladeLoss, **SMALL), TRIPLETS, "splade"
        ),
        Case(cached_late, PAIRS, "multi-vector"),
        Case(own(masking_tokens), PAIRS, obstacle="changes the model's input input_ids"),
    ]
    run_cases(layout, cases, encoders, tmp_path)
