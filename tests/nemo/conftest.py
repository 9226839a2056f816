from importlib.util import find_spec

# `make test-compat` runs these in an environment that has NeMo.
collect_ignore = [] if find_spec("nemo") else ["test_lightning.py"]
