"""What CLIP and SigLIP share: image-text pairs, and the ids that mark their duplicates."""

from typing import Any, NamedTuple

from torch import Tensor

from mpcl.comm import Shard
from mpcl.kernels import Runs
from mpcl.losses.common.call import Call
from mpcl.losses.common.inputs import Features, Inputs, Scalar, check_same_rows
from mpcl.losses.common.logits import Logits, Product
from mpcl.losses.common.masks import Ids
from mpcl.losses.common.options import Options, one_of
from mpcl.losses.common.pairwise import PairwiseLoss


class Pairs(NamedTuple):
    images: Features
    texts: Features
    scale: Scalar
    # The image ids and the text ids, of those that were given.
    ids: list[Tensor]
    bias: Scalar | None = None


class PairedLoss(PairwiseLoss[Pairs]):
    """Image i is paired with text i, and with any text that shares an image id or a text id."""

    def __init__(self, options: Options, duplicates: str) -> None:
        super().__init__(options)
        self.duplicates: str = one_of("duplicates", duplicates, ("positive", "ignore"))

    def _check_pairs(
        self, inputs: Inputs, images: Any, texts: Any, scale: Any, image_ids: Any, text_ids: Any
    ) -> Pairs:
        images, texts = inputs.features(image_features=images, text_features=texts)
        scale = inputs.scalar("logit_scale", scale)
        check_same_rows("image_features", images.rows, "text_features", texts.rows)
        image_ids = inputs.ids("image_ids", image_ids, "image_features")
        text_ids = inputs.ids("text_ids", text_ids, "text_features")
        inputs.settings["duplicates"] = self.duplicates
        return Pairs(images, texts, scale, [x for x in (image_ids, text_ids) if x is not None])

    def _logits(self, call: Call, batch: Pairs) -> Logits:
        images, texts = batch.images, batch.texts
        product = Product(images, texts, [Ids(x, Shard(x, texts.counts)) for x in batch.ids])
        diagonal = Runs(len(images.rows), len(texts.rows), texts.rows.device)
        ignores = self.duplicates == "ignore"
        return Logits(call, product, diagonal, batch.scale, batch.bias, drop_matches=ignores)
