"""The trainer's data: files become records, records become examples, examples become batches."""

from mpcl.extras import needs_extra

with needs_extra("train"):
    from mpcl.train.data.config import DataConfig
    from mpcl.train.data.dataset import Dataset
    from mpcl.train.data.records import DataError
    from mpcl.train.data.stream import TrainingBatches
    from mpcl.train.data.tasks import Batch, Task, split_batch
    from mpcl.train.data.tokens import HashedWords, Tokenizer

__all__ = [
    "Batch",
    "DataConfig",
    "DataError",
    "Dataset",
    "HashedWords",
    "Task",
    "Tokenizer",
    "TrainingBatches",
    "split_batch",
]
