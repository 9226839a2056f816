import importlib.util

import pytest

pytest.register_assert_rewrite("tests.kernels.contract")

# Triton is optional, and the tests on the oldest torch run without it.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_triton*"]
