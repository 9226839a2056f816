import pytest
import torch

pytest.register_assert_rewrite("tests.kernels.contract")

# `make gpu-check` runs these, and fails where there is no GPU.
collect_ignore_glob = [] if torch.cuda.device_count() else ["test_*"]
