"""`python -m mpcl`, which is also the module to give to `deepspeed` and `torchrun`."""

import sys

from mpcl.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
