from tests.megatron.conftest import HAS_PRETRAIN

collect_ignore = ["test_old_megatron.py" if HAS_PRETRAIN else "test_pretrain.py"]
