"""Matryoshka's prefixes, laid side by side so that one exchange carries them all."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch.nn.functional as F
from torch import Tensor

from mpcl.kernels import compute_dtype
from mpcl.losses.common.nonfinite import nan_unless_finite


@dataclass(frozen=True)
class Prefixes:
    dims: tuple[int, ...]
    weights: tuple[float, ...]

    def normalized(self, features: Tensor) -> list[Tensor]:
        """Each prefix with unit rows, in float32 or better."""
        width, longest = features.shape[1], max(self.dims)
        if width < longest:
            raise ValueError(f"the features have width {width}. Keep dims={self.dims} within it.")
        if width > longest:  # a NaN past the longest prefix is still a non-finite input
            features = features[:, :longest] + nan_unless_finite(features[:, longest:])
        features = features.to(compute_dtype(features.dtype))
        return [F.normalize(features[:, :dim]) for dim in self.dims]

    def spans(self) -> list[slice]:
        """Where each prefix lies along the width, once they are concatenated."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(self.dims)])]
