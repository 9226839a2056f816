"""Python runs this first in each process that `tests/commands.py` starts.

The garbage collector would scan torch's and Megatron's modules again and again while they are
imported, and once more at exit, which is a third of a short job. It still scans the job's objects.
"""

import gc
import sys

_modules = 0


def _freeze_imports(phase, _):
    global _modules
    if phase == "stop":
        if len(sys.modules) > _modules + 50:
            gc.freeze()
        _modules = len(sys.modules)


gc.set_threshold(50_000)
gc.callbacks.append(_freeze_imports)
