"""Other libraries' losses, each under the signature of mpcl's. None of them is a dependency.

inf-cl 1.2.1, memeff 0.3.1 and siglip-kernel 0.1.2 need one GPU. In Triton's interpreter they give
the dense result, in float32 and float16.
"""

import ast
import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import Tensor

_PACKAGE = "_mpcl_bench_open_clip"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def open_clip() -> ModuleType:
    """open_clip's loss module, without the rest of its package, which needs torchvision."""
    spec = importlib.util.find_spec("open_clip")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent
    sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [str(folder)]

    # Its helpers share a file with imports of torchvision, so only the functions are taken.
    path, utils = folder / "utils.py", ModuleType(f"{_PACKAGE}.utils")
    tree = ast.parse("from __future__ import annotations\nimport torch")
    source = ast.parse(path.read_text(encoding="utf-8"))
    needed = ("scaled_matmul", "squeeze_scalar")
    tree.body += [node for node in source.body if getattr(node, "name", None) in needed]
    exec(compile(tree, path, "exec"), utils.__dict__)
    sys.modules[utils.__name__] = utils
    return importlib.import_module(f"{_PACKAGE}.loss")


def _inf_cl(image_features: Tensor, text_features: Tensor, logit_scale: Tensor) -> Tensor:
    # It cuts the width into heads, of 256 by default.
    head_dim, flash_loss = (
        math.gcd(image_features.shape[1], 256),
        importlib.import_module("inf_cl").cal_flash_loss,
    )
    one_way = functools.partial(flash_loss, scale=logit_scale, head_dim=head_dim)
    return (
        one_way(image_features, text_features) + one_way(text_features, image_features)
    ).mean() / 2


def _memeff(image_features: Tensor, text_features: Tensor, logit_scale: Tensor) -> Tensor:
    return _memeff_loss(logit_scale)(image_features, text_features)


@functools.lru_cache(maxsize=1)
def _memeff_loss(logit_scale: Tensor) -> Callable[..., Tensor]:
    """Its temperature is a fixed number, which is read once. `stable` would rescale gradients."""
    return importlib.import_module("memeff").MemoryEfficientCLIPLoss(
        temperature=1 / logit_scale.item(), normalized_inputs=True, stable=False
    )


def _siglip_kernel(
    image_features: Tensor, text_features: Tensor, logit_scale: Tensor, logit_bias: Tensor
) -> Tensor:
    loss = importlib.import_module("siglip_kernel").fused_siglip_loss
    return loss(image_features, text_features, logit_scale.log(), logit_bias)


# Each library's module, the loss that it computes, and a call of it.
ON_GPU: dict[str, tuple[str, str, Callable[..., Tensor]]] = {
    "inf-cl": ("inf_cl", "clip", _inf_cl),
    "memeff": ("memeff", "clip", _memeff),
    "siglip-kernel": ("siglip_kernel", "siglip", _siglip_kernel),
}
