"""Tiny encoders of sentence-transformers' kinds, their data, and their trainers on CPU ranks."""

import copy
import warnings
from pathlib import Path

import sentence_transformers as theirs
import torch
from datasets import Dataset
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder, SpladePooling
from torch.utils.data import SequentialSampler
from transformers import BertConfig, BertForMaskedLM, BertModel, BertTokenizer

from mpcl.integrations import sentence_transformers as ours
from tests.harness.compare import assert_equal
from tests.trainers.layouts import SGD, with_layout

LR, WIDTH = 0.1, 16
SENTENCE = "a ring of ranks passes blocks text around while each keeps its own images and sums"
WORDS = SENTENCE.split()


def texts(seed, count=12):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 9, (count,), generator=generator).tolist()
    return [
        " ".join(WORDS[i] for i in torch.randperm(len(WORDS), generator=generator)[:n])
        for n in lengths
    ]


def columns(width, label=None, count=12):
    data = {f"text{at}": texts(at, count) for at in range(width)}
    return Dataset.from_dict(data if label is None else data | {"label": label.tolist()})


def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return BertTokenizer({token: i for i, token in enumerate(tokens)}, model_max_length=16)


class Encoders:
    """Makes each kind from one small BERT, without dropout."""

    def __init__(self, folder):
        self._bert, self._masked = str(Path(folder, "bert")), str(Path(folder, "masked"))
        config = BertConfig(
            vocab_size=len(tokenizer()),
            hidden_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=24,
            max_position_embeddings=16,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
            initializer_range=0.3,
        )
        torch.manual_seed(0)
        for kind, path in ((BertModel, self._bert), (BertForMaskedLM, self._masked)):
            kind(config).save_pretrained(path)
            tokenizer().save_pretrained(path)
        # Now, since under ZeRO 3's arguments a model would be loaded as shards.
        self._made = {kind: self._make(kind) for kind in ("dense", "splade", "csr", "multi-vector")}

    def __getitem__(self, kind):
        return copy.deepcopy(self._made[kind])

    def _make(self, kind):
        if kind == "splade":
            modules = [
                Transformer(self._masked, transformer_task="fill-mask"),
                SpladePooling("max"),
            ]
            return theirs.SparseEncoder(modules=modules, device="cpu")
        if kind == "multi-vector":
            names = dict.fromkeys(["module_input_name", "module_output_name"], "token_embeddings")
            last = [Dense(WIDTH, 8, **names), MultiVectorMask(["ring"]), Normalize(**names)]
            return theirs.MultiVectorEncoder(modules=[Transformer(self._bert), *last], device="cpu")
        modules = [Transformer(self._bert), Pooling(WIDTH)]
        if kind == "csr":
            # No unit counts as dead, which would depend on how many forwards there have been.
            last = SparseAutoEncoder(WIDTH, 32, k=4, k_aux=4, dead_threshold=10**6)
            return theirs.SparseEncoder(modules=[*modules, last], device="cpu")
        return theirs.SentenceTransformer(modules=modules, device="cpu")


def in_order(dataset, **options):
    return DefaultBatchSampler(SequentialSampler(dataset), **options)


def make_trainer(layout, folder, model, loss, data, settings=None, package=ours, **options):
    """A window has eight rows."""
    kind = type(model).__name__
    defaults = {"learning_rate": LR, "num_train_epochs": 1, "gradient_accumulation_steps": 2}
    defaults |= {"per_device_train_batch_size": 4 // layout.ranks, "batch_sampler": in_order}
    args = getattr(theirs, f"{kind}TrainingArguments")(
        str(folder), **SGD | defaults | layout.training_arguments() | (settings or {})
    )
    args.dataloader_drop_last = False
    model.model_card_data.generate_widget_examples = False
    trainer = getattr(package, f"{kind}Trainer")(model, args, data, loss=loss, **options)
    return with_layout(layout, trainer)


def whole_loss(trainer, loss, rows):
    """As their trainer computes it on one batch of these rows."""
    features, labels = trainer.collect_features(trainer.data_collator(rows.to_list()))
    if labels is not None and labels.is_floating_point():
        labels = labels.double()
    value = loss(features, labels)
    return sum(value.values()) if isinstance(value, dict) else value


def train(trainer):
    """Returns what it has said of running batch by batch."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.train()
    return [str(x.message) for x in said if "batch by batch" in str(x.message)]


def logged(trainer, name="loss"):
    return [x[name] for x in trainer.state.log_history if name in x]


def check_update(found, expected, start, tolerance=1e-4):
    """Of all parameters as one. Each argument has them by name."""
    ours, theirs = (
        torch.cat([(x[name].double() - old).flatten() for name, old in start.items()])
        for x in (found, expected)
    )
    assert theirs.any()
    assert_equal(ours, theirs, tolerance, "the update")
