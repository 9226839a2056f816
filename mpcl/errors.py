"""The errors that every rank of a group raises together."""


class RankMismatchError(ValueError):
    """The ranks disagree on a call, or some passed invalid arguments."""


class RankTimeoutError(TimeoutError):
    """Some ranks did not arrive in time, or the link to them was lost."""


class NonFiniteError(FloatingPointError):
    """An input held a NaN or an infinity, under `on_nonfinite="raise"`."""


class ReplayError(RuntimeError):
    """The second pass of a two-pass step did not reproduce the first."""
