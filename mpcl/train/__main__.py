"""`python -m mpcl.train ...` is `python -m mpcl train ...`, for launchers that take a module."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_module("mpcl", run_name="__main__")
