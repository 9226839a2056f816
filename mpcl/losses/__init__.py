"""One file per loss, holding its maths. What they share is in `common`."""

import sys

from mpcl.losses.common import options

# A loss that an earlier release pickled names its options' class by this path.
sys.modules[f"{__name__}.options"] = options
