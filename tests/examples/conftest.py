from tests.megatron.conftest import HAS_PRETRAIN

NEED_PRETRAIN = ["test_after_training.py", "test_commands.py", "test_pretrain.py", "test_towers.py"]
collect_ignore = ["test_old_megatron.py"] if HAS_PRETRAIN else NEED_PRETRAIN
