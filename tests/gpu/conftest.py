import pytest
import torch

from tests.gpu import ON_GPU

pytest.register_assert_rewrite("tests.kernels.contract")

# `make gpu-check` runs these, and fails where there is no GPU.
collect_ignore_glob = ["test_*"] if ON_GPU and not torch.cuda.device_count() else []
