"""What CLIP and SigLIP share: image-text pairs, their duplicates, and the walk over blocks."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mpcl.comm import Part, Visit
from mpcl.kernels import Block, Owners, Sinks, Tally
from mpcl.losses.call import Call
from mpcl.losses.inputs import Inputs
from mpcl.losses.options import Options, one_of
from mpcl.losses.pairwise import PairwiseLoss, logit_stats


class PairedLoss(PairwiseLoss):
    """Image i is paired with text i, and with any text that shares an image id or a text id."""

    def __init__(self, options: Options, duplicates: str) -> None:
        super().__init__(options)
        self.duplicates: str = one_of("duplicates", duplicates, ("positive", "ignore"))

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        images, texts = inputs.row_counts.values()
        if images != texts:
            raise ValueError(
                f"image_features has {images} rows and text_features has {texts}. "
                "Pass one row of each for every pair."
            )
        inputs.ids("image_ids", "image_features")
        inputs.ids("text_ids", "text_features")
        inputs.terms["duplicates"] = self.duplicates


def text_columns(call: Call) -> dict[str, Part]:
    names = [n for n in ("text_features", "image_ids", "text_ids") if call.get(n) is not None]
    return {name: call.part(call[name], "text_features") for name in names}


class PairBlocks:
    """This rank's images against every rank's texts, block by block."""

    def __init__(
        self, call: Call, loss: PairedLoss, tally_kept: bool = False, origin: Tensor | None = None
    ) -> None:
        """The first pass's sums of logits are measured from `origin`, one number per row."""
        self._call, self._ignores = call, loss.duplicates == "ignore"
        self._ids = [name for name in ("image_ids", "text_ids") if call.get(name) is not None]
        self._exchange = call.exchange(text_columns)
        self.span = call.span("image_features")
        rows = len(call["image_features"])
        self._diagonal = torch.arange(rows, device=call.zero.device)
        # Filled by the first pass, per row: the pair's logit, its duplicates, and its candidates.
        vectors = call.zero.new_zeros(4, rows)
        self.positives, self.duplicates, self.duplicate_logits, self.kept_logits = vectors
        self.tally = Tally(
            matches=self.duplicates,
            match_logits=None if self._ignores else self.duplicate_logits,
            kept_logits=self.kept_logits if tally_kept else None,
            origin=origin,
        )

    def visits(
        self, buffers: Mapping[str, Tensor] | None = None
    ) -> Iterator[tuple[Block, slice, Sinks]]:
        """Each block, its columns' place in the global batch, and where its gradients go."""
        buffers = buffers or {}
        travelling = {name: x for name, x in buffers.items() if name == "text_features"}
        for visit in self._exchange.visits(travelling):
            start = visit.starts["text_features"]
            columns = slice(start, start + len(visit.rows["text_features"]))
            sinks = Sinks(buffers.get("image_features"), visit.gradients.get("text_features"))
            yield self._block(visit), columns, sinks

    def stats(self) -> dict[str, tuple[Tensor, Tensor | float]]:
        origin = 0 if self.tally.origin is None else self.tally.origin
        further = self.duplicates * (not self._ignores)
        negatives = self._call.total("text_features") - 1 - self.duplicates
        positive_logits = self.positives + self.duplicate_logits + further * origin
        negative_logits = self.kept_logits - self.duplicate_logits + negatives * origin
        return logit_stats(
            (positive_logits.sum(), (1 + further).sum()),
            (negative_logits.sum(), negatives.sum()),
            len(self.positives),
        )

    def _block(self, visit: Visit) -> Block:
        call, own_start = self._call, self.span.start - visit.starts["text_features"]
        return Block(
            call["image_features"],
            visit.rows["text_features"],
            call["logit_scale"],
            Owners(own_start, self._diagonal, self.positives),
            ids=[(call[name], visit.rows[name]) for name in self._ids],
            drop_matches=self._ignores,
        )
