"""Automodel's private names, as of 0.7.0."""

from typing import Any

from nemo_automodel.components.config._arg_parser import parse_args_and_load_config
from nemo_automodel.recipes.retrieval import train_bi_encoder
from torch import Tensor

from mpcl.extras import require

__all__ = ["parse_args_and_load_config"]

require(
    "nemo-automodel",
    train_bi_encoder,
    "_get_autocast_ctx _unpack_qp _unwrap_model_for_attrs _uses_multi_vector_scoring",
)
require(
    "nemo-automodel",
    train_bi_encoder.TrainBiEncoderRecipe,
    "_forward_backward_step _run_train_optim_step",
)
autocast = train_bi_encoder._get_autocast_ctx
queries_and_passages = train_bi_encoder._unpack_qp
unwrapped = train_bi_encoder._unwrap_model_for_attrs
is_multi_vector = train_bi_encoder._uses_multi_vector_scoring


class WindowRecipe(train_bi_encoder.TrainBiEncoderRecipe):
    """The stock recipe, with one forward and backward for all the microbatches of a step."""

    def backward_window(self, batches: list[dict[str, Any]]) -> Tensor:
        """Leaves the reduced gradients, and returns the loss to log."""
        raise NotImplementedError

    def _run_train_optim_step(self, batches: Any, *args: Any, **kwargs: Any) -> Any:
        # To the stock step, which goes on to clip, update and log, the window is one microbatch.
        return super()._run_train_optim_step([list(batches)], *args, **kwargs)

    def _forward_backward_step(self, _: int, window: Any, *, loss_buffer: Any, **__: Any) -> None:
        loss_buffer.append(self.backward_window(window))
