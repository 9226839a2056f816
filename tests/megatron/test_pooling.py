"""Every pooling, padded and packed, on sequences that are split over ranks."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams

from mpcl.integrations.megatron import ContrastiveHead
from tests.harness.compare import assert_equal
from tests.megatron.job import Setup
from tests.megatron.test_head import make_config

LENGTHS, WIDTH = [5, 1, 12, 0, 7], 3
PLAIN = {"mean": lambda x: x.mean(0), "first": lambda x: x[0], "last": lambda x: x[-1]}


def zigzag(x, cp):
    chunks = x.tensor_split(2 * cp.size())
    return torch.cat([chunks[cp.rank()], chunks[-1 - cp.rank()]])


def layouts(cp):
    """Yields each token's index among the real ones or -1, as [length, rows], a mask, a packing."""
    texts = torch.arange(sum(LENGTHS)).split(LENGTHS)
    for left in (False, True):
        rows = [F.pad(x, (12 - len(x), 0) if left else (0, 12 - len(x)), value=-1) for x in texts]
        index = zigzag(torch.stack(rows, 1), cp)
        yield index, index.T >= 0, None
    padded = [F.pad(x, (0, -len(x) % 4), value=-1) for x in texts]
    index = torch.cat([*(zigzag(x, cp) for x in padded), torch.full((2,), -1)])[:, None]
    real, bounds = (
        F.pad(torch.tensor([len(x) for x in y]), (1, 0)).cumsum(0) for y in (texts, padded)
    )
    yield index, index.T >= 0, bounds.int()
    yield index, None, PackedSeqParams("thd", cu_seqlens_q=real, cu_seqlens_q_padded=bounds)


@pytest.mark.parametrize("ranks", [1, 2], ids=["whole", "sequence and context parallel"])
def test_features_and_gradients_are_those_of_each_text_alone(ranks):
    setup = Setup(tp=ranks, cp=ranks, config={"sequence_parallel": ranks > 1})

    def work(cluster):
        tp, cp, generator = cluster.groups.tp, cluster.groups.cp, torch.Generator().manual_seed(0)
        tokens, weights = (
            torch.randn(n, WIDTH, generator=generator).double()
            for n in (sum(LENGTHS), len(LENGTHS))
        )
        tokens.requires_grad_()
        for (pooling, plain), (index, mask, packing) in itertools.product(
            PLAIN.items(), layouts(cp)
        ):
            pooled = [plain(x) if len(x) else x.new_zeros(WIDTH) for x in tokens.split(LENGTHS)]
            expected = F.normalize(torch.stack(pooled))
            (whole_grad,) = torch.autograd.grad(expected, tokens, weights)

            own = index.chunk(tp.size())[tp.rank()]
            is_real = own[..., None] >= 0
            hidden = torch.where(is_real, tokens[own], torch.nan).detach().requires_grad_()
            head = ContrastiveHead(setup.transformer_config(), [WIDTH], pooling=pooling)
            features, _ = head(hidden, masks=[mask], cu_seqlens=[packing])
            features.backward(weights)
            assert_equal(features, expected, 1e-10, pooling)
            # Megatron will average over the context-parallel ranks.
            assert_equal(hidden.grad / cp.size(), whole_grad[own] * is_real, 1e-10, pooling)

    setup.run(work)


def test_bad_packings_are_named():
    head, pack = ContrastiveHead(make_config(), [8]), torch.zeros(6, 1, 8)
    for bounds in ([2, 4], [0, 4, 3], [0, 7]):
        with pytest.raises(ValueError, match="must rise from 0 to at most the pack's 6 tokens"):
            head(pack, cu_seqlens=[torch.tensor(bounds)])
    with pytest.raises(ValueError, match=r"take a \[tokens, 1, width\] tower.*got \[3, 2, 8\]"):
        head(pack.view(3, 2, 8), cu_seqlens=[torch.tensor([0, 3])])
    with pytest.raises(ValueError, match="cu_seqlens must be a list with an entry"):
        head(pack, cu_seqlens=torch.tensor([0, 6]))
