"""An embedder keeps padding from its head and its attention, or refuses."""

from functools import partial

import pytest
import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.integrations.megatron import global_batch_schedule
from mpcl.step import patched
from tests.harness.compare import assert_equal, relative_error
from tests.megatron.job import Setup
from tests.megatron.test_embedder import VOCABULARY, embedder, pairs

TOKENS = torch.randint(VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(6) < torch.tensor([[3], [6], [1], [4]])
CAUSAL = torch.ones(1, 1, 6, 6).triu(1).bool()
# The same texts, padded on the left with one id.
LEFT_REAL = REAL.flip(1)
LEFT = torch.full_like(TOKENS, VOCABULARY - 1).masked_scatter(LEFT_REAL, TOKENS[REAL])
HIDES_LEFT = CAUSAL | ~LEFT_REAL[:, None, None]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_megatrons_own_masks_are_read_and_doubtful_ones_refused(pooling):
    def work(cluster):
        model = embedder(cluster.setup, cluster.groups, pooling=pooling).double()

        def features(attention_mask=None, tokens=TOKENS, **keywords):
            return model(tokens, None, attention_mask, **keywords)[0]

        def refused(message, *args, **keywords):
            with pytest.raises(ValueError, match=message):
                features(*args, **keywords)

        expected, unpadded = features(pooling_mask=REAL), features()
        assert relative_error(unpadded, expected) > 0.1
        assert_equal(features(CAUSAL | ~REAL[:, None, None]), expected, 1e-12)
        assert_equal(features(padding_mask=~REAL), expected, 1e-12)
        assert_equal(features(CAUSAL, loss_mask=torch.ones(4, 6)), unpadded, 1e-12)

        hidden = model.embedding(TOKENS, None)
        assert_equal(features(decoder_input=hidden, pooling_mask=None), unpadded, 1e-12)
        labels = TOKENS.masked_fill(~REAL, -100)
        for name, x in (("loss_mask", REAL.float()), ("decoder_input", hidden), ("labels", labels)):
            refused("would pool padding", CAUSAL, **{name: x})
        refused("would pool padding", REAL)
        refused("negative entries", pooling_mask=~REAL * -1e9)
        refused("must be a tensor", pooling_mask=REAL.tolist())
        assert_equal(features(CAUSAL[0, 0]), unpadded, 1e-12)
        for marks in (REAL.long(), ~REAL):
            assert_equal(features(marks, pooling_mask=REAL), expected, 1e-12)
        sees_itself = (CAUSAL | ~REAL[:, None, None]) & ~torch.eye(6).bool()
        for mask in (sees_itself, CAUSAL | (REAL[:, None, None] != REAL[:, None, :, None])):
            refused("cannot tell the padding", mask)
            assert_equal(features(mask, pooling_mask=REAL), expected, 1e-12)

        # Rotary embeddings are in float32, and these texts have moved.
        assert_equal(features(HIDES_LEFT, LEFT, pooling_mask=LEFT_REAL), expected, 1e-6)
        for mask in (None, CAUSAL):
            refused("attend to padding", mask, LEFT, pooling_mask=LEFT_REAL)
        refused("attend to padding", padding_mask=(torch.arange(6) == 2).expand(4, -1))
        refused("attend to padding", LEFT_REAL, pooling_mask=LEFT_REAL)
        # What is left out here is a prompt, which the text is to see.
        with_prompts = features(CAUSAL, pooling_mask=LEFT_REAL)
        assert relative_error(features(HIDES_LEFT), with_prompts) > 0.01
        features(None, LEFT, pooling_mask=LEFT_REAL, padding_mask=torch.zeros_like(REAL))

        attention = model.decoder.layers[0].self_attention
        with patched(attention, "attn_mask_type", AttnMaskType.padding):
            refused("attend to padding", padding_mask=~REAL)
        softmax = attention.core_attention.scale_mask_softmax
        # Its kernel takes no mask, though texts as short as these do not reach it.
        softmax.scaled_masked_softmax_fusion = softmax.input_in_float16 = True
        softmax.softmax_in_fp32 = False
        refused("layers ignore such a mask", HIDES_LEFT, LEFT)

    Setup().run(work)


class Forgetful(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs, **_):
        return self.module(*inputs)


def test_what_does_not_reach_every_stage_is_refused_on_every_rank():
    def work(cluster):
        model = embedder(cluster.setup, cluster.groups).double()

        def step(model, mask, **changes):
            tokens = None if cluster.is_last else TOKENS
            return run(model, lambda: model(tokens, None, None, pooling_mask=mask), **changes)

        def run(model, forward, num_microbatches=2, **changes):
            def forward_step(*_):
                return forward(), lambda x: pairs(*x)

            results = global_batch_schedule(mpcl.ClipLoss())(
                forward_step_func=forward_step,
                data_iterator=None,
                model=model,
                num_microbatches=num_microbatches,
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

        def left(attention_mask):
            return lambda: model(LEFT, None, attention_mask)

        assert run(model, left(HIDES_LEFT)) == pytest.approx(step(model, REAL), rel=1e-6)
        with pytest.raises(ValueError, match="Pass it on every stage"):
            run(model, left(None if cluster.is_last else HIDES_LEFT))
        plain = partial(model, TOKENS, None, None)
        with pytest.raises(ValueError, match="called the embedder twice"):
            run(model, lambda: (plain(), plain())[0])
        recomputed = partial(checkpoint, plain, use_reentrant=False)
        assert run(model, recomputed, 1) == run(model, plain, 1)

    Setup(pp=2, dp=2).run(work)
