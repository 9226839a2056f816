"""The head, the packing and `cpu_mode`, on one process. The layout test splits them over ranks."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import pipeline_parallel
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig

import mpcl
from mpcl.integrations.megatron import ContrastiveHead, TowerPacking, cpu_mode, install


def make_config(**options):
    return TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, **options)


def test_the_head_pools_real_tokens_projects_and_normalises():
    head = ContrastiveHead(make_config(), [8, 5], 4, logit_scale=10.0, logit_bias=-3.0)
    images, texts = torch.randn(3, 2, 8), torch.randn(4, 2, 5)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 1]])
    texts[2] = torch.nan
    a, b, scale, bias = head(images, texts, masks=[None, mask])
    pooled = images.mean(0), torch.stack([texts[:2, 0].mean(0), texts[3, 1]])
    for found, x, projection in zip((a, b), pooled, head.projections, strict=True):
        torch.testing.assert_close(found, F.normalize(x @ projection.weight.T))
    assert scale.item() == pytest.approx(10) and bias.item() == -3
    head.logits.log_scale.data.fill_(9)
    assert head(images, texts)[2].item() == pytest.approx(100)


def test_a_scale_over_its_limit_can_fall_but_not_rise():
    head = ContrastiveHead(make_config(), [8], 4)
    head.logits.log_scale.data.fill_(4.7)
    for sign, expected in ((1, 100), (-1, 0)):
        _, scale = head(torch.ones(1, 1, 8))
        (gradient,) = torch.autograd.grad(sign * scale.sum(), head.logits.log_scale)
        assert gradient.item() == pytest.approx(expected)


def test_a_shared_projection_serves_towers_of_different_rows():
    head = ContrastiveHead(make_config(), [8, 8], 4, share_projection=True)
    passages = torch.randn(3, 6, 8)
    queries, found, _ = arguments = head(passages[:, ::3], passages)
    torch.testing.assert_close(queries, found[::3])
    mpcl.RetrievalLoss()(*arguments).backward()
    assert [x.grad is not None for x in head.parameters()] == [True, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_scale_and_bias_are_not_rounded_with_the_model(dtype):
    head = ContrastiveHead(make_config(), [8], 4, logit_bias=-10.01).to(dtype)
    _, scale, bias = head(torch.randn(3, 2, 8, dtype=dtype))
    assert head.projections[0].weight.dtype == dtype
    assert (scale.item(), bias.item()) == pytest.approx((1 / 0.07, -10.01))
    assert head.double().logits.log_scale.dtype == torch.float64


def test_the_head_names_wrong_input():
    head = ContrastiveHead(make_config(), [8], 4)
    with pytest.raises(ValueError, match=r"widths \[8\].*got \[\[2, 8\]\]"):
        head(torch.zeros(2, 8))
    with pytest.raises(ValueError, match=r"\[rows, sequence\], here \[2, 3\]; got \[3, 2\]"):
        head(torch.zeros(3, 2, 8), masks=[torch.ones(3, 2)])
    with pytest.raises(ValueError, match="the multiplier itself"):
        ContrastiveHead(make_config(), [8], 4, logit_scale=-2.6)


def test_towers_of_any_shapes_travel_in_one_tensor():
    shapes = [(5, 2, 8), (3, 6, 7), (1, 1, 1)]
    packing, towers = TowerPacking(make_config(), shapes), [torch.randn(s) for s in shapes]
    packed = packing.pack(*towers)
    assert packed.shape == (packing.seq_length, packing.micro_batch_size, 8) == (5 + 8 + 1, 2, 8)
    assert packed._base is None  # deallocate_pipeline_outputs refuses a view
    torch.testing.assert_close(packing.unpack([packed]), towers, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"expects the towers as \[\(5, 2, 8\)"):
        packing.pack(*reversed(towers))
    with pytest.raises(ValueError, match="2 context- and sequence-parallel ranks can split"):
        TowerPacking(make_config(context_parallel_size=2), shapes)


def test_cpu_mode_and_install_put_everything_back():
    def state():
        owners = (torch, torch.Tensor, torch.cuda, torch.cuda.random, pipeline_parallel, schedules)
        return [{n: x for n, x in vars(owner).items() if callable(x)} for owner in owners]

    with cpu_mode():  # its first use imports modules
        pass
    before = state()
    with pytest.raises(KeyError), cpu_mode(), install(mpcl.ClipLoss()):
        assert torch.zeros(1, device="cuda").is_cpu and state() != before
        raise KeyError
    assert state() == before
