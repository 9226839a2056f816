"""Megatron's own MimoModel as an embedder, colocated and on separate ranks."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.distributed import finalize_model_grads

import mpcl
from mpcl.integrations.megatron import as_embedder, embed_dataset, global_batch_schedule
from mpcl.step import patched
from tests.harness.compare import assert_equal, relative_error
from tests.harness.docs import blocks, run_python
from tests.megatron.job import PER_TOKEN, SHARDED
from tests.megatron.mimo_job import (
    LENGTH,
    ROWS,
    TOKENS,
    Job,
    Shape,
    batch_of,
    call,
    config_of,
    on_ranks,
    pairs,
    stock_model,
)

OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 100}
# Where the dense model could not be given the ranks' masks.
DRY = {"hidden_dropout": 0}


def refused(job, message, **changes):
    with pytest.raises(ValueError, match=message):
        job.forward_backward(**changes)


def twice(model, batch):
    call(model, batch)
    return call(model, batch)


def test_colocated_on_two_stages_of_two_replicas():
    def work(cluster):
        job = Job(cluster, ddp=OVERLAP)
        job.assert_exact(evaluates=True)
        assert len(job.chunks[0].modality_submodules) == 2 * (dist.get_rank() < 2)
        Job(cluster, keep=0, pooling="mean", virtual=2).assert_exact()
        Job(cluster, keep="all", apart=True, config=PER_TOKEN, frozen="images.enc").assert_exact(1)

        for name in ("loss_mask", "attention_mask"):
            job.call = lambda model, batch, name=name: call(model, batch, **{name: batch["mask"]})
            refused(job, "would pool padding")
        job.call = twice
        refused(job, "called the embedder twice")

    shape = Shape(dp=2, pp=2, offset=0)
    on_ranks(work, images=shape, audio=shape, language=shape)


@pytest.mark.parametrize("widths", [(1, 2), (2, 1)], ids=["fan-in", "fan-out"])
def test_colocated_with_a_layout_for_each_module(widths):
    def work(cluster):
        job = Job(cluster, apart=True)
        job.chunks[0].modality_submodules.eval()
        job.assert_exact()
        job.chunks[0].train()
        refused(job, "Turn dropout off in one of the two")
        refused(job, "language model's groups", pg_collection=cluster.own["images"])
        refused(Job(cluster), "one DDP cannot reduce both")
        # A replica without images must still join the frozen layers' backward.
        Job(cluster, apart=True, config=DRY, frozen=r"language_model\.(emb|dec)").assert_exact(1)

    images, language = (Shape(tp=tp, dp=2 // tp, offset=0) for tp in widths)
    on_ranks(work, images=images, language=language)


def assert_faults_reach_all(job, cases):
    """Each case is a rank, and which forward of its second microbatch fails."""
    for rank, run in cases:
        runs = Counter()

        def failing(model, batch, rank=rank, run=run, runs=runs):
            runs[batch["number"]] += 1
            if (dist.get_rank(), batch["number"], runs[2]) == (rank, 2, run):
                raise ValueError("a broken image")
            return Job.call(job, model, batch)

        with patched(job, "call", failing):
            refused(job, "a broken image")


def test_a_deeper_encoder_that_fans_in():
    def work(cluster):
        Job(cluster, ddp=OVERLAP).assert_exact(evaluates=True)
        # The language model keeps its graphs, and so does not expect a placeholder.
        job = Job(cluster, "all" if "language" in cluster.own else 0, config=PER_TOKEN)
        assert_faults_reach_all(job, [(0, 1), (3, 2), (4, 1)])
        job.assert_exact(1)
        Job(cluster, adam=True, ddp=OVERLAP | SHARDED).assert_exact()

    on_ranks(work, images=Shape(dp=2, pp=2), language=Shape())


def test_a_deeper_language_model_that_fans_out():
    def work(cluster):
        Job(cluster, config={"deallocate_pipeline_outputs": True}).assert_exact()

        def finalize(*_, **__):
            """As programs written for Megatron's own schedule do."""
            ((name, groups),) = cluster.own.items()
            finalize_model_grads(job.wrappers, pg_collection=groups)
            job.wrappers[0].scale_gradients(torch.tensor(0.5 if name == "images" else 1.0))

        job, scale = Job(cluster, keep=0, pooling="mean"), 2.0 if dist.get_rank() else 8.0
        job.config.finalize_model_grads_func = finalize
        job.config.grad_scale_func = lambda x: x * scale
        assert_faults_reach_all(job, [(0, 1), (0, 2), (1, 2)])
        job.assert_exact(1, scale=scale)
        Job(cluster, frozen=r"images|embedding|layers\.[01]").assert_exact(1)
        Job(cluster, once="split", config=DRY).assert_exact(1)

    on_ranks(work, images=Shape(), language=Shape(dp=2, pp=2))


@pytest.mark.parametrize(
    "shapes",
    [
        {"images": Shape(tp=2), "language": Shape(tp=2)},
        {"images": Shape(pp=2), "audio": Shape(), "language": Shape()},
        {"images": Shape(), "audio": Shape(offset=0), "language": Shape(cp=2)},
    ],
    ids=["tensor-parallel", "encoders of two depths", "encoders on one rank, context-parallel"],
)
def test_other_layouts_on_separate_ranks(shapes):
    def work(cluster):
        Job(cluster, keep=1, pooling="mean", config={} if cluster.attends else DRY).assert_exact()

    on_ranks(work, **shapes)


def test_the_bridges_options_and_what_is_refused():
    def work(cluster):
        is_encoder = "images" in cluster.own
        one_way = {"bridge_requires_backward": {"images": False}}
        shapes = {"bridge_recv_shape_fns": {"images": lambda x: (4 * len(x["images"]), 8)}}
        Job(cluster, keep=0, frozen="images", bridge=one_way | shapes).assert_exact()
        refused(Job(cluster, bridge=one_way), "its bridge sends no gradient")
        refused(Job(cluster, bridge={"module_output_ndim": None}), "module_output_ndim")
        dtypes = {"bridge_comm_dtypes": {"images": torch.float32}}
        refused(Job(cluster, bridge=dtypes), "returned torch.float64")

        def with_a_term(output):
            queries, passages, scale = pairs(output)
            term = {"microbatch_loss": (0 * queries.sum(), len(queries))}
            return {"queries": queries, "passages": passages, "logit_scale": scale, **term}

        # Its count is not announced, so the step clears the gradients and runs again.
        job = Job(cluster, frozen="images", once="split", config=DRY)
        job.forward_step = lambda data, model: (job.call(model, next(data)), with_a_term)
        job.assert_exact(1)

        job = Job(cluster)
        with patched(job, "schedule", global_batch_schedule(mpcl.SeparateTowers(mpcl.ClipLoss()))):
            refused(job, "without SeparateTowers")
        with patched(job, "call", twice):
            refused(job, "called the embedder twice")
        refused(job, "differ in num_microbatches", num_microbatches=3 + is_encoder)
        with pytest.raises(ValueError, match="whose modules share their ranks"):
            embed_dataset(job.forward_step, job.model, [0], micro_batch_size=1, **job.keywords)
        refused(job, "both p2p_communicator=", p2p_communicator=None)
        with patched(job.config, "variable_seq_lengths", is_encoder):
            refused(job, "variable_seq_lengths=True")
        with patched(job.keywords["p2p_communicator"], "topology", {"images": [], "language": []}):
            refused(job, "use mpcl.SeparateTowers")
        with patched(job.configs["images"], "fp8", "hybrid"):
            refused(job, 'fp8_recipe="delayed"')
        job = Job(cluster, config=PER_TOKEN | {"moe_aux_loss_coeff": 0.1})
        with patched(job.configs["images"], "num_moe_experts", 2):
            refused(job, "one count of tokens")

    on_ranks(work, images=Shape(), language=Shape())


def test_the_head_finds_the_padding_or_the_model_is_refused():
    def work(cluster):
        configs = {name: config_of(name, x) for name, x in cluster.groups.items()}
        with pytest.raises(ValueError, match="Give it the MimoModel itself"):
            as_embedder(stock_model(cluster.groups, configs).language_model)

        (model,), batch = Job(cluster, pooling="mean", config=DRY).chunks, batch_of(0, 0, [])
        real = batch["mask"]
        expected, _ = call(model, batch, pooling_mask=real)
        assert relative_error(call(model, batch)[0], expected) > 0.01
        dense = torch.ones(LENGTH, LENGTH).triu(1).bool() | ~real[:, None, None]
        assert_equal(call(model, batch, attention_mask=dense)[0], expected, 1e-12)
        assert_equal(call(model, batch, padding_mask=~real)[0], expected, 1e-12)
        with pytest.raises(ValueError, match="attend to padding"):
            call(model, batch, attention_mask=real.flip(1), pooling_mask=real.flip(1))
        # Some rows begin with an image, whose tokens are no padding.
        call(model, batch, pooling_mask=real & (batch["tokens"] != TOKENS["images"]))

        cluster.attends = False  # local attention refuses packs
        (model,), batch = Job(cluster, config=DRY).chunks, batch_of(0, 1, [])
        real, positions = batch["mask"], torch.arange(LENGTH).repeat(1, ROWS)
        found, _ = model(
            batch["tokens"].view(1, -1),
            positions,
            cu_seqlens=F.pad(real.sum(1).cumsum(0), (1, 0))[None],
            cu_seqlens_padded=LENGTH * torch.arange(ROWS + 1)[None],
            max_seqlen=torch.tensor([LENGTH]),
        )
        assert not real.all()
        assert_equal(found, call(model, batch, pooling_mask=real)[0], 1e-12)

    on_ranks(work, images=Shape(), language=Shape(offset=0))


def test_the_guides_script(tmp_path):
    (script,) = (x for x in blocks("docs/multimodal.md") if "test_mimo.py" in (x.marker or ""))
    run_python(script.code, tmp_path, ranks=3)
