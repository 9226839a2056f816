"""Uses NVIDIA apex's fused Adam and LayerNorm where its CUDA build is installed."""

import importlib
import importlib.util
from enum import Enum
from pathlib import Path

import torch

# The compiled modules behind FusedAdam and FusedLayerNorm.
_EXTENSIONS = ("amp_C", "fused_layer_norm_cuda")


class Apex(Enum):
    """What `import apex` would find. The value says so in words, with the remedy."""

    ABSENT = "not installed (it is optional)"
    CUDA = "NVIDIA's CUDA build"
    PYTHON_ONLY = (
        "NVIDIA's, but its CUDA extensions are missing or do not load, which breaks Megatron's "
        "optimizer. Rebuild it with APEX_CPP_EXT=1 APEX_CUDA_EXT=1, or run: pip uninstall apex"
    )
    UNRELATED = "PyPI's unrelated web toolkit, not NVIDIA's. Run: pip uninstall apex"

    @property
    def is_problem(self) -> bool:
        return self in (Apex.PYTHON_ONLY, Apex.UNRELATED)


def find_apex() -> Apex:
    """Tell the builds apart without importing `apex`: the unrelated package raises on import."""
    spec = importlib.util.find_spec("apex")
    if spec is None or spec.origin is None:  # a bare folder of that name has no origin
        return Apex.ABSENT
    if not (Path(spec.origin).parent / "multi_tensor_apply").is_dir():
        return Apex.UNRELATED
    try:
        for extension in _EXTENSIONS:
            importlib.import_module(extension)
    except ImportError:
        return Apex.PYTHON_ONLY
    return Apex.CUDA


def is_fused(device: torch.device) -> bool:
    return device.type == "cuda" and find_apex() is Apex.CUDA


def adamw_class(device: torch.device) -> type[torch.optim.AdamW]:
    """FusedAdam decouples weight decay by default, so the two are interchangeable."""
    if is_fused(device):
        return importlib.import_module("apex.optimizers").FusedAdam
    return torch.optim.AdamW


def layer_norm_class(device: torch.device) -> type[torch.nn.LayerNorm]:
    """Both have the same parameters, so weights trained with one load into the other."""
    if is_fused(device):
        return importlib.import_module("apex.normalization").FusedLayerNorm
    return torch.nn.LayerNorm
