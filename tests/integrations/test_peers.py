"""The dense definitions against the code of the libraries that they follow."""

import importlib
import itertools
import runpy
import sys
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import mpcl
from mpcl.integrations import open_clip as drop_ins
from mpcl.losses import reference
from mpcl.tools.bench.libraries import open_clip
from tests.examples.test_losses import FOLDER, QUEUE, recipe
from tests.harness.compare import assert_equal, relative_error

pytestmark = pytest.mark.slow
ROWS, SCALE = 7, 20.0


def unit(*shape):
    return F.normalize(torch.randn(shape, dtype=torch.float64), dim=-1)


def assert_same(ours, theirs, *inputs):
    """Both see unit rows. Peers that normalise again only drop the gradient along each row."""
    results = []
    for loss in (ours, theirs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        value = loss(*(F.normalize(x, dim=-1) for x in leaves))
        results.append([value, *torch.autograd.grad(value, leaves)])
    for found, expected in zip(*results, strict=True):
        assert_equal(found, expected, 1e-10)


def in_runs(*columns):
    return torch.stack(columns, 1).flatten(0, 1)


@pytest.fixture
def loss_module(monkeypatch):
    """Imports one module, without the `__init__`s above it, which need torchvision."""
    torch.manual_seed(0)

    def load(name, *empty_packages):
        top = name.partition(".")[0]
        root = Path(PathFinder.find_spec(top).origin).parents[1]
        for package in (top, name.rpartition(".")[0], *empty_packages):
            monkeypatch.setitem(sys.modules, package, module := ModuleType(package))
            module.__path__ = [str(root.joinpath(*package.split(".")))]
        return importlib.import_module(name)

    return load


def test_directions_and_hardness_are_sentence_transformers():
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    others = ("query_to_query", "doc_to_query", "doc_to_doc")
    subsets = [x for n in range(4) for x in itertools.combinations(others, n)]
    modes = (None, "in_batch_negatives", "hard_negatives", "all_negatives")
    for more, partition, hardness in itertools.product(subsets, ("joint", "per_direction"), modes):
        if partition == "joint" or more in ((), ("doc_to_query",)):
            options = {"directions": ("query_to_doc", *more), "partition_mode": partition}
            options |= {"hardness_mode": hardness, "hardness_strength": 3.0 * bool(hardness)}
            peer = MultipleNegativesRankingLoss(None, SCALE, **options)
            assert_same(
                lambda q, *p, x=options: reference.retrieval_loss(q, in_runs(*p), SCALE, **x),
                lambda *columns, peer=peer: peer.compute_loss_from_embeddings(list(columns), None),
                *unit(4, ROWS, 5),
            )


def test_gist_is_sentence_transformers():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import GISTEmbedLoss

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    torch.manual_seed(0)
    guides = unit(3, ROWS, 3)
    for strategy, anchors, positives in itertools.product(
        ("absolute", "relative"), *[(True, False)] * 2
    ):
        options = {"margin": 0.1, "margin_strategy": strategy}
        options |= {"contrast_anchors": anchors, "contrast_positives": positives}
        peer = GISTEmbedLoss(model, model, 1 / SCALE, **options)

        def theirs(*columns, peer=peer):
            # Modules that hand on given embeddings, in the place of the two encoders.
            peer.model, peer.guide = Given(columns), Given(guides)
            return peer([{"column": torch.tensor(index)} for index in range(3)], None)

        def ours(q, *p, options=options):
            guide = {"guide_queries": guides[0], "guide_passages": in_runs(*guides[1:])}
            return reference.gist_loss(q, in_runs(*p), SCALE, **guide, **options)

        assert_same(ours, theirs, *unit(3, ROWS, 5))


class Given(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def forward(self, features):
        return {"sentence_embedding": self.columns[int(features["column"])]}


def test_distillation_and_its_drop_in_are_open_clips():
    torch.manual_seed(0)
    scale, teacher = torch.tensor(SCALE).double(), (*unit(2, ROWS, 3), torch.tensor(9.0).double())
    weights = {"contrastive_weight": 0.3, "distill_weight": 2.0}

    def weighted(module):
        def loss(a, b):
            named = module.DistillClipLoss()(a, b, scale, *teacher, output_dict=True)
            return 0.3 * named["contrastive_loss"] + 2 * named["distill_loss"]

        return loss

    for ours in (
        lambda a, b: reference.distill_clip_loss(a, b, scale, *teacher, **weights),
        weighted(drop_ins),
    ):
        assert_same(ours, weighted(open_clip()), *unit(2, ROWS, 5))


@pytest.mark.parametrize("normalize", [False, True])
def test_late_interaction_is_colpalis_but_for_its_padding(loss_module, monkeypatch, normalize):
    monkeypatch.setenv("COLPALI_SCORES_BACKEND", "torch")
    module = loss_module("colpali_engine.loss.late_interaction_losses", "colpali_engine.utils")
    peer = module.ColbertLoss(1 / SCALE, normalize_scores=normalize)
    query_mask = torch.arange(3) <= torch.arange(ROWS)[:, None] % 3

    def ours(q, p, **masks):
        return reference.late_interaction_loss(q, p, SCALE, normalize_scores=normalize, **masks)

    q, p = unit(ROWS, 3, 5), unit(ROWS, 4, 5)
    assert_same(
        lambda q, p: ours(q, p, query_mask=query_mask),
        lambda q, p: peer(q * query_mask[..., None], p),
        q,
        p,
    )
    # Its padding is zeros, which win wherever a passage's real tokens all score below 0.
    assert relative_error(peer(q, F.pad(p, (0, 0, 0, 1))), peer(q, p)) > 1e-3


def test_the_recipes_are_lightlys_and_sentence_transformers(loss_module):
    from sentence_transformers.sparse_encoder.losses import FlopsLoss

    def lightly(name):
        packages = ("models", "models.modules", "models.utils", "utils")
        return loss_module(f"lightly.loss.{name}", *(f"lightly.{x}" for x in packages))

    dino, splade = (runpy.run_path(str(FOLDER / f"{name}.py")) for name in ("dino", "splade"))
    a, b = unit(ROWS, 4), unit(ROWS, 4)
    koleo = lightly("koleo_loss").KoLeoLoss()
    koleo.pairwise_distance.eps = 0.0  # it adds this to each coordinate, beside the one in the log
    assert_same(dino["koleo"], koleo, a)
    assert_equal(mpcl.sinkhorn(a), lightly("swav_loss").sinkhorn(a), 1e-10)
    assert_same(recipe("vicreg"), lightly("vicreg_loss").VICRegLoss(), a, b)
    assert_same(splade["flops"], FlopsLoss(None).compute_loss_from_embeddings, a)

    ours, theirs = recipe("moco"), lightly("ntx_ent_loss").NTXentLoss(0.2, (QUEUE, 4)).double()
    for step in range(4):
        queries, keys = unit(QUEUE // 2, 4).requires_grad_(), unit(QUEUE // 2, 4)
        if step < 2:  # their queue starts with random keys, and ours empty
            ours(queries, keys), theirs(queries, keys)
        else:
            assert_same(partial(ours, keys=keys), partial(theirs, out1=keys), queries.detach())


def test_ntxent_is_lightlys(loss_module):
    packages = ("lightly.models", "lightly.models.modules", "lightly.models.utils", "lightly.utils")
    peer = loss_module("lightly.loss.ntx_ent_loss", *packages).NTXentLoss(1 / SCALE)
    assert_same(lambda a, b: reference.ntxent_loss(a, b, SCALE), peer, *unit(2, ROWS, 5))
