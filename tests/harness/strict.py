"""Strict mode, on each rank: makes gloo as unforgiving as NCCL, and logs every operation.

It watches the operations of mpcl and of tests/comm. The frameworks' own pass through, since they
choose their calls by back end. `nccl_rules.breaches` checks the logs of all ranks together.
"""

import json
import sys

import torch
import torch.distributed as dist

WATCHED = ("mpcl.", "tests.comm.")
POISON = 0xFF  # NaN in every float type, -1 in every integer type
_ALL_REDUCE = ("allreduce",)
_TWO_BUFFERS = (
    "all_gather_single",
    "_allgather_base",
    "reduce_scatter_single",
    "_reduce_scatter_base",
)
_REFUSED = ("send", "recv", "recv_anysource")
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


def _is_watched():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("torch.distributed.") and frame.f_back:
        if frame.f_globals["__name__"].startswith("torch.distributed.pipelining"):
            return False
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(WATCHED)


def _bytes(tensor):
    return tensor.data.contiguous().view(-1).view(torch.uint8)


class _Work:
    """One handle for a whole operation. Only `wait` makes its results readable."""

    def __init__(self, log, sent, received):
        self._log, self.works = log, []
        self._sent = [(tensor, _bytes(tensor).clone()) for tensor in sent]
        self._received = [(tensor, tensor.data.contiguous().clone()) for tensor in received]
        self.shadows = [shadow for _, shadow in self._received]
        for tensor in received:
            _bytes(tensor).fill_(POISON)
        log.unwaited.add(self)

    def is_completed(self):
        return all(work.is_completed() for work in self.works)

    def wait(self, *timeout):
        if self not in self._log.unwaited:
            return True
        self._log.unwaited.remove(self)
        for work in self.works:
            work.wait(*timeout)
        if not all(torch.equal(_bytes(tensor), before) for tensor, before in self._sent):
            self._log.breach("rule 6: a send buffer changed before the wait")
        for tensor, shadow in self._received:
            if tensor.is_contiguous() and (_bytes(tensor) != POISON).any():
                self._log.breach("rule 6: a receive buffer was written before the wait")
            tensor.data.copy_(shadow)
        self._sent = self._received = self.shadows = ()
        return True


class StrictMode:
    def __init__(self, path):
        # Line by line, because gloo aborts the process on some breaches.
        self._file = path.open("w", buffering=1)
        self.unwaited = set()
        self._batch = dist.batch_isend_irecv
        dist.batch_isend_irecv = lambda ops: (self._hop if _is_watched() else self._batch)(ops)
        for names, handler in (
            (_ALL_REDUCE, self._all_reduce),
            (_TWO_BUFFERS, self._two_buffers),
            (_REFUSED, self._lone_message),
        ):
            for name in filter(lambda name: hasattr(dist.ProcessGroup, name), names):
                self._intercept(name, handler)

    def finish(self):
        """Called when the rank has done all that it set out to do."""
        if self.unwaited:
            self.breach("rule 6: an operation was never waited for")
        self._write(kind="end")

    def breach(self, message):
        self._write(kind="breach", message=message)

    def _write(self, **entry):
        self._file.write(json.dumps(entry) + "\n")

    def _intercept(self, name, handler):
        original = getattr(dist.ProcessGroup, name)

        def method(group, *args, **kwargs):
            if _is_watched():
                return handler(name, original, group, *args, **kwargs)
            return original(group, *args, **kwargs)

        setattr(dist.ProcessGroup, name, method)

    def _describe(self, tensor):
        if not tensor.is_contiguous():
            self.breach("rule 5: a tensor is not contiguous")
        if tensor.dtype == torch.int16:
            self.breach("rule 5: NCCL has no int16")
        return f"{tensor.numel()} of {tensor.dtype}"

    def _record(self, group, **entry):
        self._write(group=[group.group_name, *dist.get_process_group_ranks(group)], **entry)

    def _collective(self, name, group, tensor, options):
        operation = getattr(options, "reduceOp", None)
        if operation is not None:
            if any(operation == bitwise for bitwise in _BITWISE):
                self.breach("rule 5: NCCL has no bitwise reduction")
            if operation == dist.ReduceOp.SUM and tensor.dtype == torch.bool:
                self.breach("rule 5: NCCL does not sum bools")
            name = f"{name} {operation.op.name}"
        self._record(group, kind="collective", content=f"{name} on {self._describe(tensor)}")

    def _all_reduce(self, name, original, group, tensors, options):
        self._collective(name, group, tensors[0], options)
        work = _Work(self, [], tensors)
        work.works = [original(group, work.shadows, options)]
        return work

    def _two_buffers(self, name, original, group, output, tensor, options):
        self._describe(output)
        self._collective(name, group, tensor, options)
        work = _Work(self, [tensor], [output])
        work.works = [original(group, work.shadows[0], tensor, options)]
        return work

    def _lone_message(self, name, original, group, *args):
        self.breach(f"rule 1: a {name} outside batch_isend_irecv")
        return original(group, *args)

    def _hop(self, operations):
        group = operations[0].group
        sends, receives = ([o for o in operations if o.op is f] for f in (dist.isend, dist.irecv))
        listed = [[[o.peer, self._describe(o.tensor), o.tag] for o in x] for x in (sends, receives)]
        self._record(group, kind="hop", sends=listed[0], receives=listed[1])
        work = _Work(self, [o.tensor for o in sends], [o.tensor for o in receives])
        untagged = [dist.P2POp(dist.isend, o.tensor.contiguous(), o.peer, group) for o in sends] + [
            dist.P2POp(dist.irecv, shadow, o.peer, group)
            for o, shadow in zip(receives, work.shadows, strict=True)
        ]
        work.works = self._batch(untagged)
        return [work]
