from importlib.util import find_spec
from pathlib import Path

# `make test-compat` runs this with megatron-core 0.21, whose wheel has Megatron-LM's training loop.
_folders = map(Path, find_spec("megatron").submodule_search_locations)
collect_ignore = [] if any((x / "training").is_dir() for x in _folders) else ["test_train_step.py"]
