"""Watches the tensors that operations make, and has one of them run out of memory."""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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
