from importlib.util import find_spec

# `make test-compat` runs each of these in an environment that has its NeMo.
_HAS = {
    "test_lightning.py": find_spec("nemo"),
    "test_automodel.py": find_spec("nemo_automodel"),
    "test_bridge*.py": find_spec("megatron") and find_spec("megatron.bridge"),
}
collect_ignore_glob = [name for name, spec in _HAS.items() if not spec]
