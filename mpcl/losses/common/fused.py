"""The bases of the losses whose terms are dot products, and which run on the fused kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from mpcl.comm import Shard, taking_part
from mpcl.kernels import Runs, choose_kernel
from mpcl.losses.common.base import Arguments, Loss, Options, Scorer
from mpcl.losses.common.call import Call, Share, with_gradients
from mpcl.losses.common.inputs import Features, Inputs, Scalar, check_same_rows, check_same_width
from mpcl.losses.common.logits import Ids, Logits, Product, ranking_stats
from mpcl.validation import one_of

Batch = TypeVar("Batch")


class PairwiseLoss(Loss, Generic[Batch]):
    """Its first two arguments are the features of the rows and of the columns.

    A subclass writes `_check`, `_logits` and `_compute`. `Batch` holds its checked arguments.
    """

    # What `once` advises when its microbatches give the wrong number of rows.
    once_remedy = ""

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Tensor:
        """`forward`, as part of a given call: `MatryoshkaLoss` passes its own."""
        batch = self._open(call, *args, **kwargs)
        return call.solve(lambda: self._share(self._logits(call, batch), batch))

    def scorer(self, others: Arguments, call: Call | None = None) -> Scorer:
        call, (first, second) = call or Call(self), self.positional[:2]
        # Zeros stand in for the rows that are to come.
        zeros = others[second].new_zeros(self._count_rows(others), *others[second].shape[1:])
        batch = self._open(
            call, **others, **{first: zeros.requires_grad_(zeros.is_floating_point())}
        )
        call.exchange, share = "gather", partial(self._share, batch=batch)
        with call.computing():
            return taking_part(
                call.peers, lambda: RowScorer(self._logits(call, batch), share, self.once_remedy)
            )

    def _share(self, logits: Logits, batch: Batch) -> Share:
        share = self._compute(logits, batch)
        if self.options["stats"] == "all":
            share.stats |= ranking_stats(logits)
        return share

    def _open(self, call: Call, *args: Any, **kwargs: Any) -> Batch:
        with call.checking() as inputs:
            batch = self._check(inputs, *args, **kwargs)
            assert inputs.device is not None
            choose_kernel(self.options["backend"], inputs.device, inputs.dtype)  # it may refuse
        return batch

    def _count_rows(self, others: Arguments) -> int:
        """How many rows of the first argument go with the other arguments."""
        return len(others[self.positional[1]])

    def _check(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Batch:
        """Takes `forward`'s arguments, before the handshake."""
        raise NotImplementedError

    def _logits(self, call: Call, batch: Batch) -> Logits:
        raise NotImplementedError

    def _compute(self, logits: Logits, batch: Batch) -> Share:
        """The loss's formula. Under `once`, `logits` is a window of the batch's rows."""
        raise NotImplementedError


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
        self,
        inputs: Inputs,
        images: Any,
        texts: Any,
        scale: Any,
        *,
        image_ids: Any = None,
        text_ids: Any = None,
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
        diagonal = Runs(len(images.rows), len(texts.rows), texts.rows.device)
        product = Product(
            images, texts, diagonal, [Ids(x, Shard(x, texts.counts)) for x in batch.ids]
        )
        ignores = self.duplicates == "ignore"
        return Logits(call, product, batch.scale, batch.bias, drop_matches=ignores)


class RowScorer:
    """Implements `Scorer`. `remedy` is the advice for a wrong number of rows.

    The columns of all ranks are gathered once. Each microbatch then goes through the loss's own
    formula as a window of the logits, and the columns' gradient builds up until the end.
    """

    def __init__(self, logits: Logits, compute: Callable[[Logits], Share], remedy: str) -> None:
        self._logits, self._call, self._compute = logits, logits.call, compute
        self._first, self._second = self._call.inputs.sharded
        self._remedy, self._scored = remedy, 0
        # A window of no rows lays out the sums, so that a rank that fails can still add its own.
        none = logits.product.a.rows[:0]
        self._total = self._share_of(slice(0, 0), Features.of(none, none.dtype))

    def score(self, rows: Tensor) -> Tensor:
        call, tensors = self._call, self._call.inputs.tensors
        if error := call.peers.ledger.error:
            raise error
        call.inputs.matrix(self._first, rows)
        check_same_width(self._first, rows, self._second, tensors[self._second])
        span = slice(self._scored, self._scored + len(rows))
        self._scored = span.stop
        if self._scored > self._logits.runs.rows:
            self.check_complete()
        tensors[self._first][span] = rows.detach()  # for `on_nonfinite` and `dump_dir`
        share = self._share_of(span, call.inputs.converted(rows))
        self._total.add(share)
        base = 0 * share.total
        return with_gradients(call.zeros(), call.feature_gradients(share, base, base))

    def finish(self) -> Tensor:
        return self._call.solve(
            lambda: replace(self._total, grads=self._logits.take_grads()), has_late_inputs=True
        )

    def check_complete(self) -> None:
        if self._scored != (expected := self._logits.runs.rows):
            raise ValueError(
                f"the microbatches of `once` gave {self._scored} rows of {self._first}, and the "
                f"other microbatches call for {expected}. {self._remedy}"
            )

    def _share_of(self, rows: slice, features: Features) -> Share:
        with self._call.computing():
            return self._compute(self._logits.window(rows, features))
