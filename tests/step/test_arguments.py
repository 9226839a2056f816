"""`outputs`, `whole_batch` and "report": an unchanged model and any loss, without a wrapper."""

import pytest
import torch

import mpcl
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.engines import ENGINES
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.step.test_ordinary_models import CHUNKS, ROWS, layers
from tests.step.twin import check


@pytest.mark.parametrize("engine", ENGINES)
def test_outputs_may_read_parameters_for_a_sum_of_losses_with_a_report(engine):
    clip, siglip = mpcl.ClipLoss(), mpcl.SigLipLoss()

    def both(a, b, logit_scale, logit_bias=-1.0):
        return clip(a, b, logit_scale) + 0.1 * siglip(a, b, logit_scale, logit_bias)

    def forward(self, x):
        output = {"embeds": (self.image(x).tanh(), self.text(x).tanh()), "text": "a caption"}
        # Only the dense twin is told of the scale.
        return output if self is model else output | {"scale": self.scale.exp()}

    def outputs(output, chunk):
        a, b = output["embeds"]
        report = {"first": chunk[0][0, 0], "rows": len(a)}
        return {"a": a, "b": b, "logit_scale": model.scale.exp(), "report": report}

    def dense(outputs):
        a, b = map(torch.cat, zip(*(x["embeds"] for x in outputs), strict=True))
        scale = outputs[0]["scale"]
        return reference.clip_loss(a, b, scale) + 0.1 * reference.siglip_loss(a, b, scale, -1.0)

    def work(rank):
        loss = mpcl.whole_batch(both)
        check(ENGINES[engine], model, CHUNKS, loss, dense, outputs=outputs, keep=1)
        assert loss.stats["rows"] == 3
        assert_equal(loss.stats["first"], ROWS[:5, 0, 0].mean(), 1e-6)

    model = Function(forward, **layers("image", "text"))
    run_ranks(2, work)


X = torch.ones(2, 3, requires_grad=True)


@pytest.mark.parametrize(
    ("loss", "output", "message"),
    [
        (mpcl.whole_batch(lambda a, t: a.sum()), {"a": X, "t": 0.1}, "Name it in whole_batch's"),
        (mpcl.whole_batch(lambda a: a.sum()), {"a": X, "b": X}, "pick them with `outputs`"),
        (mpcl.whole_batch(lambda a: a.sum()), {"a": X, "report": 1.0}, "must be a dict of numbers"),
        (mpcl.whole_batch(lambda a: a.sum()), {"a": X, "report": {"x": X}}, "one-element tensor"),
        (mpcl.ClipLoss(), {"image_features": X, "logit_scale": 1}, "has no text_features"),
    ],
)
def test_outputs_that_the_loss_cannot_take(loss, output, message):
    with pytest.raises(ValueError, match=message):
        mpcl.cached_backward(Function(lambda _: output), loss, [(), ()])
