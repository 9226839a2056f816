from importlib.util import find_spec
from pathlib import Path

# The wheel has Megatron-LM's loop from 0.21 on, which needs Python 3.12.
_folders = map(Path, find_spec("megatron").submodule_search_locations)
HAS_PRETRAIN = any((x / "training").is_dir() for x in _folders)
collect_ignore = [] if HAS_PRETRAIN else ["test_mimo.py", "test_train_step.py"]
