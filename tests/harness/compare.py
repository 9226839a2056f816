import torch

# The largest relative error that counts as equal to the dense float64 result.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5}


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`; absolute where that is zero."""
    actual, expected = (
        torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected)
    )
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    return float((actual - expected).norm() / (expected.norm() or 1.0))


def assert_equal(actual, expected, tolerance, what=""):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{what}: relative error {error:.3g} is over {tolerance:g}"
