"""The errors that every rank of a group raises together."""


class RankMismatchError(ValueError):
    """The ranks disagree on a call, or some of them passed invalid arguments.

    The message says what differs, and names the ranks by their global rank. The next valid call
    works. On one process, invalid arguments raise a plain `ValueError`.

    Examples:
        ```python
        width = 16 if torch.distributed.get_rank() == 0 else 32
        mpcl.ClipLoss()(torch.ones(4, width), torch.ones(4, width), 1.0)  # raises on every rank
        ```
    """


class RankTimeoutError(TimeoutError):
    """Some ranks did not arrive in time, or the link to them was lost.

    The message names those ranks. The group cannot be used again, so let the process exit and
    restart the job. If the ranks are only slow, give the loss a longer `timeout`. It is also
    raised, after ten seconds, when an exchange's own buffers fit in memory on some ranks and not on
    others.

    Examples:
        ```python
        if torch.distributed.get_rank() == 0:  # the other ranks never make this call
            mpcl.ClipLoss(timeout=5)(images, texts, 10.0)  # raises; pass group="local" instead
        ```
    """


class NonFiniteError(FloatingPointError):
    """An input held a NaN or an infinity, under `on_nonfinite="raise"`.

    The message names the rank and the argument.

    Examples:
        >>> broken = torch.full((2, 2), torch.nan)
        >>> mpcl.ClipLoss(on_nonfinite="raise")(broken, torch.eye(2), 1.0)
        Traceback (most recent call last):
        mpcl.errors.NonFiniteError: ...NaN or infinity in image_features...
    """


class ReplayError(RuntimeError):
    """A microbatch gave other outputs in its replay than in its first forward.

    Its gradient would be wrong, so the step raises before the optimizer changes any parameter. A
    common cause is a random generator of the model's own, which the step cannot put back.

    Examples:
        >>> model, own = torch.nn.Linear(4, 4), torch.Generator()
        >>> def noisy(output, x):
        ...     return output + torch.randn(output.shape, generator=own), x, 1.0
        >>> microbatches = torch.randn(8, 4).split(4)
        >>> mpcl.cached_backward(model, mpcl.ClipLoss(), microbatches, outputs=noisy, keep=0)
        Traceback (most recent call last):
        mpcl.errors.ReplayError: ...differs between the two passes...
    """
