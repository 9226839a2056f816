"""An embedder whose head gets no pooling_mask finds the padding, or refuses."""

import pytest
import torch
from torch import nn

import mpcl
from mpcl.integrations.megatron import global_batch_schedule
from tests.harness.compare import assert_equal, relative_error
from tests.megatron.job import Setup
from tests.megatron.test_embedder import VOCABULARY, embedder, pairs

TOKENS = torch.randint(VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(6) < torch.tensor([[3], [6], [1], [4]])
CAUSAL = torch.ones(1, 1, 6, 6).triu(1).bool()


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_megatrons_own_masks_are_read_and_doubtful_ones_refused(pooling):
    def work(cluster):
        model = embedder(cluster.setup, cluster.groups, pooling=pooling).double()

        def features(attention_mask=None, **keywords):
            return model(TOKENS, None, attention_mask, **keywords)[0]

        expected, unpadded = features(pooling_mask=REAL), features()
        assert relative_error(unpadded, expected) > 0.1
        assert_equal(features(CAUSAL | ~REAL[:, None, None]), expected, 1e-12)
        assert_equal(features(padding_mask=~REAL), expected, 1e-12)
        assert_equal(features(CAUSAL, loss_mask=torch.ones(4, 6)), unpadded, 1e-12)

        hidden = model.embedding(TOKENS, None)
        assert_equal(features(decoder_input=hidden, pooling_mask=None), unpadded, 1e-12)
        for doubtful in ({"loss_mask": REAL.float()}, {"decoder_input": hidden}):
            with pytest.raises(ValueError, match="would pool padding"):
                features(CAUSAL, **doubtful)

    Setup().run(work)


class Forgetful(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs, **_):
        return self.module(*inputs)


def test_a_mask_that_stops_at_an_earlier_stage_or_a_wrapper_is_refused_on_every_rank():
    def work(cluster):
        model = embedder(cluster.setup, cluster.groups).double()

        def step(model, mask, **changes):
            def forward_step(_, model):
                tokens = None if cluster.is_last else TOKENS
                return model(tokens, None, None, pooling_mask=mask), lambda x: pairs(*x)

            results = global_batch_schedule(mpcl.ClipLoss())(
                forward_step_func=forward_step,
                data_iterator=None,
                model=model,
                num_microbatches=2,
                seq_length=6,
                micro_batch_size=4,
                **changes,
            )
            return [x["loss"].item() for x in results]

        model.config.finalize_model_grads_func = None
        # Only the second replica's texts are padded.
        mask = REAL if cluster.groups.dp.rank() else torch.ones_like(REAL)
        for forward_only in (False, True):
            with pytest.raises(ValueError, match="would pool padding"):
                step(model, None if cluster.is_last else mask, forward_only=forward_only)
        with pytest.raises(ValueError, match="would pool padding"):
            step(Forgetful(model), mask)
        assert step(model, mask if cluster.is_last else None) == step(model, mask)
        assert step(model, None if cluster.is_last else torch.ones_like(REAL)) == step(model, None)

    Setup(pp=2, dp=2).run(work)
