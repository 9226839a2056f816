"""Watches the tensors that operations make, and has one of them run out of memory."""

import itertools
import sys
import traceback
from functools import cache

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.harness import strict


@cache
def _allocates(operation):
    returns = operation._schema.returns
    is_view = operation is torch.ops.aten._unsafe_view.default
    is_new = any(x.alias_info is None and "Tensor" in str(x.type) for x in returns)
    return is_new and not is_view and operation.namespace == "aten"


class largest_tensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for x in tree_leaves(result) if _allocates(operation) else ():
            self.bytes = max(self.bytes, getattr(x, "nbytes", 0))
        return result


class LiveBytes(TorchDispatchMode):
    """The most that new tensors hold at one time. A profiler would miss frees on gloo's threads."""

    def __init__(self, existing):
        super().__init__()
        self.live, self.peak = {StorageWeakRef(x.untyped_storage()): 0 for x in existing}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        # Strict mode copies each message, to see that nothing touches it before the wait.
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), 5)
        is_checks_copy = any(frame.f_globals is vars(strict) for frame, _ in callers)
        if isinstance(result, torch.Tensor) and not is_checks_copy:
            storage = result.untyped_storage()
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.live.setdefault(StorageWeakRef(storage), storage.nbytes())
            self.peak = max(self.peak, sum(self.live.values()))
        return result

    def held(self):
        return sum(size for ref, size in self.live.items() if not ref.expired())


class out_of_memory(TorchDispatchMode):
    """Fails the allocations whose numbers are in `failing`. `sites` has mpcl's line for each."""

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.sites = failing, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if _allocates(operation) and (site := _site())[0] != "tests.harness.strict":
            self.sites.append(site)
            if len(self.sites) - 1 in self.failing:
                raise torch.OutOfMemoryError(f"no room for {operation}")
        return operation(*args, **(kwargs or {}))


def _site():
    frame = sys._getframe(2)
    while frame and not frame.f_globals["__name__"].startswith(("mpcl.", "tests.harness.strict")):
        frame = frame.f_back
    return (frame.f_globals["__name__"], frame.f_lineno) if frame else (None, 0)
