"""The head and the packing, on one process. The layout test splits them over ranks."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

import mpcl
from mpcl.integrations.megatron import ContrastiveHead, TowerPacking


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


def test_a_row_without_a_token_has_finite_gradients_in_float16():
    head = ContrastiveHead(make_config(params_dtype=torch.float16), [8], 4)
    hidden = torch.randn(3, 2, 8).half().requires_grad_()
    features, scale = head(hidden, masks=[torch.tensor([[1, 1, 0], [0, 0, 0]])])
    mpcl.ClipLoss()(features, torch.eye(2, 4), scale).backward()
    assert not features[1].any() and hidden.grad[:2, 0].all() and not hidden.grad[:, 1].any()
    assert all(x.grad.isfinite().all() for x in (hidden, *head.parameters()))


def test_a_head_may_have_no_parameters_and_skip_a_tower():
    options = {"pooling": ["first", "last"], "learn_scale": False, "logit_scale": 20}
    head, hidden = ContrastiveHead(make_config(), [8, 8], **options), torch.randn(3, 2, 8)
    skipped, features, scale = head(None, hidden)
    assert skipped is None and scale.tolist() == [20] and not head.state_dict()
    torch.testing.assert_close(features, F.normalize(hidden[-1]))
    torch.testing.assert_close(head(hidden, None)[0], F.normalize(hidden[0]))


def test_a_released_state_dict_gives_the_same_outputs():
    stored = torch.load(Path(__file__).with_name("head-state-format-1.pt"))
    head = ContrastiveHead(make_config(), [8, 5], 4, logit_bias=0.0)
    head.load_state_dict(stored["state"])
    torch.testing.assert_close(list(head(*stored["towers"])), stored["outputs"])
