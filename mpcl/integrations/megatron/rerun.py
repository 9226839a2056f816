"""Takes a loss's state back when Megatron's rerun state machine repeats a step."""

import weakref
from weakref import WeakKeyDictionary

from megatron.core import rerun_state_machine
from megatron.core.rerun_state_machine import RerunMode, RerunState
from torch import nn

from mpcl.step import Buffers

# Each loss's last run, as the machine's iteration and state, and its buffers before that iteration.
_saved: WeakKeyDictionary[nn.Module, tuple[int, RerunState, Buffers]] = WeakKeyDictionary()


def undo_if_rerun(loss: object) -> None:
    """Call it before the loss advances. The machine restores only the generators and the data."""
    machine = rerun_state_machine._GLOBAL_RERUN_STATE_MACHINE
    if machine is None or machine.get_mode() == RerunMode.DISABLED:
        return
    if not isinstance(loss, nn.Module) or next(loss.buffers(), None) is None:
        return
    iteration, state, buffers = _saved.get(loss, (None, None, None))
    if buffers is None or iteration != machine.current_iteration:
        # Through proxies, or the value would keep its own key alive.
        buffers = Buffers(map(weakref.proxy, loss.modules()))
    elif state != machine.state == RerunState.RERUNNING_IN_PLACE:
        buffers.restore()
    _saved[loss] = machine.current_iteration, machine.state, buffers
