"""Drop-ins for NeMo. Those of NeMo 2.0 need only megatron-core; those of 2.7 need NeMo itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpcl.integrations.nemo.exchange import (
    neighbour_exchange,
    neighbour_exchange_bidir,
    neighbour_exchange_bidir_with_grad,
    neighbour_exchange_with_grad,
)
from mpcl.integrations.nemo.losses import ClipLoss, SigLipLoss

if TYPE_CHECKING:
    from mpcl.integrations.nemo.lightning import (  # noqa: F401
        ClipMegatronLoss,
        GlobalBatchCallback,
        SigLipMegatronLoss,
    )

__all__ = [
    "ClipLoss",
    "SigLipLoss",
    "neighbour_exchange",
    "neighbour_exchange_bidir",
    "neighbour_exchange_bidir_with_grad",
    "neighbour_exchange_with_grad",
]


def __getattr__(name: str) -> Any:
    if name in ("ClipMegatronLoss", "GlobalBatchCallback", "SigLipMegatronLoss"):
        return getattr(import_module(f"{__name__}.lightning"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
