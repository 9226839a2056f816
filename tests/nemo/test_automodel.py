"""NeMo Automodel's own setup and loop on a tiny Llama, against float64 on one process."""

import json
import random
import runpy
import shlex
import sys
from contextlib import contextmanager
from itertools import chain, pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from nemo_automodel._transformers import auto_model
from nemo_automodel._transformers.retrieval import BiEncoderModel
from nemo_automodel.components.config._arg_parser import parse_args_and_load_config
from nemo_automodel.components.models.common import inbatch_neg_utils
from nemo_automodel.recipes.retrieval import train_bi_encoder as stock
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaModel, PreTrainedTokenizerFast

from mpcl.integrations.automodel import TrainBiEncoderRecipe
from mpcl.step import patched
from tests.harness.compare import TOLERANCE, assert_equal, relative_error
from tests.harness.ranks import run_ranks
from tests.manual import own_blocks

WORDS = ["pad", *(f"w{number}" for number in range(30))]
LR, MAX_NORM = 0.5, 0.05
DATASETS = "nemo_automodel.components.datasets.llm"


def write_inputs(folder):
    """A model and its tokenizer; and 20 queries on 12 documents, so the last window is short."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, initializer_range=0.3, **sizes)
    LlamaModel(config).save_pretrained(folder / "model")
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(WORDS)}, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad")
    fast.save_pretrained(folder / "model")

    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS[1:], k=draw.randint(2, 7)))

    (corpus := folder / "corpus").mkdir()
    # The collator gives no ids for a microbatch that holds the document whose id is empty.
    documents = [{"id": "d" * number, "text": text()} for number in range(12)]
    (corpus / "train.jsonl").write_text("\n".join(map(json.dumps, documents)))
    (corpus / "merlin_metadata.json").write_text('{"class": "TextQADataset", "corpus_id": "c"}')
    rows = [
        {"question_id": i, "question": text(), "corpus_id": "c", "pos_doc": x[:1], "neg_doc": x[1:]}
        for i in range(20)
        for x in [[draw.choice(documents[1:]), *draw.choices(documents, k=2)]]
    ]
    (folder / "data.json").write_text(json.dumps({"corpus": {"path": "corpus"}, "data": rows}))


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("automodel"))
    name = {"pretrained_model_name_or_path": str(folder / "model")}
    dataset = {
        "_target_": f"{DATASETS}.retrieval_dataset.RetrievalDatasetConfig",
        "data_dir_list": str(folder / "data.json"),
        "n_passages": 3,
    }
    loader = {"collate_fn": {"_target_": f"{DATASETS}.BiEncoderCollator"}, "shuffle": False}
    config = {
        "recipe": "TrainBiEncoderRecipe",
        "temperature": 0.2,
        "dist_env": {"backend": "gloo"},
        "distributed": {"strategy": "ddp"},
        "model": {
            "_target_": "nemo_automodel.NeMoAutoModelBiEncoder.from_pretrained",
            **name,
            "pooling": "avg",
            "l2_normalize": True,
            "torch_dtype": "float32",
            "attn_implementation": "sdpa",
            "use_liger_kernel": False,
        },
        "tokenizer": {"_target_": "transformers.AutoTokenizer.from_pretrained", **name},
        "dataset": dataset,
        "dataloader": loader,
        "validation_dataset": dataset | {"data_type": "eval"},
        "validation_dataloader": loader,
        "step_scheduler": {"global_batch_size": 8, "local_batch_size": 2, "num_epochs": 1},
        "optimizer": {"_target_": "torch.optim.SGD", "lr": LR},
        "clip_grad_norm": {"max_norm": MAX_NORM},
        "checkpoint": {"enabled": False, "checkpoint_dir": str(folder / "run")},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


@contextmanager
def without_cuda():
    """Automodel asks for the current GPU, and resets its memory counters."""
    on_cpu = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    with (
        patched(auto_model, "torch", on_cpu),
        patched(torch.cuda, "current_device", lambda: "cpu"),
        patched(torch.cuda, "reset_peak_memory_stats", lambda: None),
    ):
        yield


def load(config_file, changes):
    flags = [f"--{name}={x}" for name, x in changes.items()]
    return parse_args_and_load_config(str(config_file), flags)


def whole(tensors):
    """By their names in the unwrapped model."""
    return {
        name.removeprefix("module.").replace("_checkpoint_wrapped_module.", ""): (
            (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()
        )
        for name, x in tensors
    }


def record(recipe):
    """Each step's weights, microbatches of all ranks, clipped gradients and logged figures."""
    (model,), (optimizer,), steps = recipe.model_parts, recipe.optimizer, []
    run = recipe._run_train_optim_step

    def step(batches, *args):
        dist.all_gather_object(windows := [None] * dist.get_world_size(), batches)
        steps.append({"weights": whole(model.named_parameters()), "window": [*chain(*windows)]})
        sample = run(batches, *args)
        steps[-1] |= {name: float(sample.metrics[name]) for name in ("loss", "grad_norm")}
        return sample

    def note_gradients(*_):
        steps[-1]["gradients"] = whole((name, x.grad) for name, x in model.named_parameters())

    optimizer.register_step_pre_hook(note_gradients)
    recipe._run_train_optim_step = step
    return steps


def one_process(config, step):
    """The step in float64, with the scores and the mask of Automodel's own functions."""
    options = {name: config.get(f"model.{name}") for name in ("pooling", "l2_normalize")}
    model = BiEncoderModel.build(config.model.pretrained_model_name_or_path, **options).double()
    model.load_state_dict(step["weights"])
    window, n = step["window"], config.dataset.n_passages

    def joined(tensors):
        """Tokens are padded to the most that any text has."""
        if model.pooling == "colbert":
            tensors = [F.pad(x, (0, 0) * (x.ndim - 2) + (0, 7 - x.shape[1])) for x in tensors]
        return torch.cat(tensors)

    q, p = (joined([model(stock._unpack_qp(x)[side]) for x in window]) for side in (0, 1))
    if q.ndim == 2:
        scores = q @ p.T
    else:
        mask = joined([x["d_attention_mask"] for x in window])
        scores, _ = stock.distributed_maxsim_scores_and_labels(q, p, n, mask, 0)
    scores = scores / (config.temperature if model.l2_normalize else 1)
    unique = torch.arange(len(p)).split([len(x["d_input_ids"]) for x in window])
    ids = torch.cat([x.get("passage_doc_ids", y) for x, y in zip(window, unique, strict=True)])
    inbatch_neg_utils.mask_gathered_passages_same_doc_as_positive(scores, ids, n, 0, len(q))
    (loss := F.cross_entropy(scores, n * torch.arange(len(q)))).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    assert norm > MAX_NORM
    gradients = {name: x.grad for name, x in model.named_parameters()}
    return {"loss": loss, "grad_norm": norm, "gradients": gradients}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def train(config, kind=TrainBiEncoderRecipe):
    with without_cuda():
        recipe = kind(config)
        recipe.setup()
        steps = record(recipe)
        recipe.run_train_validation_loop()
    return steps


def assert_exact(config, steps):
    for step in steps:
        expected = one_process(config, step)
        for name in ("loss", "grad_norm"):
            assert_equal(step[name], expected[name], TOLERANCE[torch.float32], name)
        assert_equal(flat(step["gradients"]), flat(expected["gradients"]), TOLERANCE[torch.float32])
    for before, after in pairwise(steps):
        moved = flat(before["weights"]) - LR * flat(before["gradients"])
        assert_equal(flat(after["weights"]), moved, 1e-6)


FSDP2 = {"distributed.strategy": "fsdp2", "distributed.mp_policy.param_dtype": "float32"}
CASES = [
    {},
    FSDP2,
    {"mpcl.keep": 0, "model.pooling": "cls", "distributed.static_graph": True},
    {"model.l2_normalize": False, "dataset.n_passages": 1},
    FSDP2 | {"mpcl.keep": 1, "distributed.defer_fsdp_grad_sync": False},
    FSDP2 | {"distributed.activation_checkpointing": True, "model.pooling": "last"},
    FSDP2 | {"mpcl.keep": 0, "model.pooling": "colbert"},
]


def test_steps_on_two_ranks_with_accumulation_equal_the_whole_batchs(config_file):
    def work(_):
        for changes in CASES:
            print(changes)  # for a failure's report
            steps = train(config := load(config_file, changes))
            assert [len(step["window"]) for step in steps] == [4, 4, 2]
            has_ids = [{"passage_doc_ids" in x for x in step["window"]} for step in steps]
            assert {True, False} in has_ids or config.dataset.n_passages == 1
            assert_exact(config, steps)
        too_few = {"dataset.data_type": "eval", "dataset.eval_negative_size": 1}
        with pytest.raises(ValueError, match=r"dataset\.n_passages is 3"):
            train(load(config_file, too_few))

    run_ranks(2, work)


def test_the_stock_recipe_misses_the_window_and_reduces_as_often(config_file):
    def counted(kind):
        """Its first step, and how often FSDP2 reduced in all."""
        with patched(_fsdp_param_group, "foreach_reduce", spy := Mock(wraps=reduce)):
            return train(load(config_file, changes), kind)[0], spy.call_count

    def work(_):
        (first, theirs), (_, ours) = map(
            counted, (stock.TrainBiEncoderRecipe, TrainBiEncoderRecipe)
        )
        expected = one_process(load(config_file, changes), first)
        assert ours == theirs > 0
        return relative_error(flat(first["gradients"]), flat(expected["gradients"]))

    reduce = _fsdp_param_group.foreach_reduce
    changes = FSDP2 | {
        "model.do_distributed_inbatch_negative": True,
        "model.detach_distributed_inbatch_negatives": False,
        "dataset.n_passages": 1,
        "step_scheduler.max_steps": 2,
    }
    print(errors := run_ranks(2, work))
    assert min(errors) > 0.3


def test_the_manuals_command_trains_an_adapter_in_bfloat16_and_resumes(config_file, tmp_path):
    (block,) = own_blocks(__file__)
    module, *flags = shlex.split(block.code.partition(" -m ")[2])
    changes = {
        "distributed.strategy": "fsdp2",
        "peft._target_": "nemo_automodel.components._peft.lora.PeftConfig",
        "peft.match_all_linear": True,
        "mpcl.keep": 1,
        "checkpoint.enabled": True,
        "step_scheduler.ckpt_every_steps": 1,
        "step_scheduler.val_every_steps": 2,
    }

    def work(_):
        saved = tmp_path / "whole/epoch_0_step_0"
        for name, more in (("whole", []), ("resumed", [f"--checkpoint.restore_from={saved}"])):
            sys.argv = [module, *(str(config_file) if x.endswith(".yaml") else x for x in flags)]
            sys.argv += [f"--{key}={x}" for key, x in changes.items()]
            sys.argv += [f"--checkpoint.checkpoint_dir={tmp_path / name}", *more]
            with without_cuda():
                runpy.run_module(module, run_name="__main__")

    def losses(run):
        lines = (tmp_path / run / "training.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    run_ranks(2, work)
    assert len(losses("whole")) == 3 and losses("resumed") == losses("whole")[1:]
    assert "val_mrr" in (tmp_path / "whole/validation.jsonl").read_text()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.do_distributed_inbatch_negative", False),
        ("model.detach_distributed_inbatch_negatives", True),
        ("distributed.strategy", "megatron_fsdp"),
        ("distributed.tp_size", 2),
        ("distributed.cp_size", 2),
        ("distributed.ep_size", 2),
        ("mpcl.keep", "most"),
        ("mpcl.kept", 1),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_before_setup(config_file, name, value):
    with pytest.raises(ValueError, match=name.split(".")[1]):
        TrainBiEncoderRecipe(load(config_file, {name: value}))
