"""Validation recall and `embed.py` in several layouts, against one float64 process."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from megatron.training import get_args, initialize_megatron
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mpcl
from mpcl.integrations.megatron import ValidationRecall, cpu_mode, embed_dataset
from mpcl.train.data import DataConfig, Dataset
from mpcl.train.data.emoji import Emoji
from tests.examples.pretrain import (
    EMBEDDING,
    EXAMPLES,
    PP2_DP2,
    SIGLIP,
    TINY,
    TP2_PP2,
    Enough,
    flags,
    pretrain,
    set_weights,
)
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.ranks import run_ranks

RECORDS, PREFIX = 37, "find: "
VIRTUAL = PP2_DP2 | {"num-layers-per-virtual-pipeline-stage": 1}
# The epsilon is among the settings that Megatron's --use-checkpoint-args would lose.
MODEL = {"num-layers": 4, "embed-dim": 16, "norm-epsilon": 0.1, "hidden-dropout": 0.1}


def embed(ranks, **options):
    options = {name.replace("_", "-"): x for name, x in options.items()}
    pretrain(EXAMPLES / "embed.py", ranks, options, defaults={"num-workers": 0})
    return load_file(options["output"])


def write_lines(path, lines, **how):
    path.write_text("".join(f"{line}\n" for line in lines), **how)
    return path


def text_records(folder):
    """The options of training, those of embed.py, and the data's settings. One query repeats."""
    names = [picture.text for picture in Emoji("eval")][::19]
    queries = [*names[: RECORDS - 1], names[0]]
    passages = [f"{name} number {i}" for i, name in enumerate(names[:RECORDS])]
    records = (
        {"query": query, "pos": [passage], "neg": [f"not {query}"]}
        for query, passage in zip(queries, passages, strict=True)
    )
    file = write_lines(folder / "records.jsonl", map(json.dumps, records))
    inputs = {
        "queries": write_lines(folder / "queries.txt", queries),
        "texts": write_lines(folder / "texts.txt", passages, encoding="utf-16", newline="\r\n"),
    }
    settings = {"text_length": 24, "passage_length": 24, "query_prefix": PREFIX}
    return {"query-prefix": PREFIX}, inputs, DataConfig(train=str(file), eval=str(file), **settings)


def image_records(folder):
    """The last image has the first's caption."""
    pictures = list(Emoji("eval"))[::19][:RECORDS]
    captions = [picture.text for picture in [*pictures[:-1], pictures[0]]]
    (folder / "images").mkdir()
    for i, picture in enumerate(pictures):
        Image.fromarray(picture.content).save(folder / f"images/{i:02}.png")
    rows = (f"images/{i:02}.png\t{caption}" for i, caption in enumerate(captions))
    file = write_lines(folder / "records.tsv", ["filepath\ttitle", *rows])
    inputs = {"images": folder / "images", "texts": write_lines(folder / "texts.txt", captions)}
    return {}, inputs, DataConfig(train=str(file), eval=str(file), text_length=8)


def dense_recall(name, queries, query_ids, keys, key_ids, answer_ids):
    query_ids, key_ids, answer_ids = (x.tolist() for x in (query_ids, key_ids, answer_ids))
    places = []
    for own, query in dict(zip(query_ids, queries, strict=True)).items():
        answers = {x for asking, x in zip(query_ids, answer_ids, strict=True) if asking == own}
        scores = {i: float(query @ key) for i, key in zip(key_ids, keys, strict=True)}
        best = max(scores[i] for i in answers)
        places.append(sum(x >= best for i, x in scores.items() if i not in answers))
    return {f"{name}_recall@{k}": sum(x < k for x in places) / len(places) for k in (1, 5, 10)}


@pytest.mark.parametrize("script", [EMBEDDING, SIGLIP], ids=lambda path: path.stem)
def test_recall_and_new_features_are_one_float64_processs_in_any_layout(script, tmp_path, capfd):
    is_text = script == EMBEDDING
    options, inputs, config = (text_records if is_text else image_records)(tmp_path)
    options |= MODEL | {"train-records": config.train, "valid-records": config.eval}
    names = ("query", "passage") if is_text else ("image", "text")

    def dense_step(_, results, forward_step, __, model, *___):
        set_weights(model)
        torch.set_default_dtype(torch.float64)
        task, tokenize = "retrieval" if is_text else "image_text", sys.modules["common"].tokenize
        batches = Dataset(config, task, tokenize).evaluation_batches(
            rows=RECORDS, rank=0, world_size=1
        )
        output, to_arguments = forward_step(batches, unwrap_model(model)[0].double().eval())
        found = to_arguments(output)
        results += [x.detach() for x in list(found.values())[:2]]
        results += [found[f"{name}_ids"] for name in names]
        raise Enough

    def still_step(train_step, _, __, ___, model, *____):
        outcome = train_step()
        set_weights(model)
        return outcome

    ((a, b, a_ids, b_ids),) = pretrain(script, 1, options, dense_step)
    run = len(b) // len(a)
    expected = dense_recall("_to_".join(names), a, a_ids, b, b_ids, b_ids[::run])
    expected |= dense_recall("_to_".join(names[::-1]), b[::run], b_ids[::run], a, a_ids, a_ids)
    assert len(set(expected.values())) > 3

    for name, layout in {
        "virtual": VIRTUAL | {"eval-iters": 1},
        "tensor": TP2_PP2 | {"eval-iters": 3, "eval-micro-batch-size": 8},
    }.items():
        folder = tmp_path / name
        saving = {"train-iters": 1, "tensorboard-dir": folder, "save": folder, "save-interval": 1}
        pretrain(script, 4, options | layout | saving, still_step)
        events = EventAccumulator(str(folder)).Reload()
        tags = [x for x in events.Tags()["scalars"] if "recall" in x and "validation" in x]
        logged = {tag.removesuffix(" validation"): events.Scalars(tag)[0].value for tag in tags}
        assert logged == pytest.approx(expected, abs=1e-7)
        lines = [x for x in capfd.readouterr().out.splitlines() if "validation" in x]
        (line,) = (x for x in lines if "recall@" in x)
        assert all(f"{key}: {x:.6f}" in line for key, x in expected.items())

    features = {"queries" if is_text else "images": a, "texts": b[::run]}
    # With one row to a microbatch the replicas take two rounds. With 64 the second has no record.
    layouts = [(2, {"micro_batch_size": 1}), (4, VIRTUAL | {"micro_batch_size": 64})]
    for (ranks, layout), saved in zip(
        layouts if is_text else [(1, {}), (4, TP2_PP2)], ("tensor", "virtual"), strict=True
    ):
        output = tmp_path / f"{saved}.safetensors"
        found = embed(ranks, load=tmp_path / saved, output=output, **inputs, **layout)
        assert found.keys() == features.keys()
        for name, x in features.items():
            assert_equal(found[name], x, TOLERANCE[torch.float32], name)
    if not is_text:
        listed = output.with_suffix(".images.txt").read_text().split()
        assert listed == [f"{i:02}.png" for i in range(RECORDS)]
        (tmp_path / "images/30.png").write_text("damaged")
        with pytest.raises(AssertionError, match=r"(?s)rank 0:.*30.png is not.*rank 1:.*30.png"):
            embed(2, load=tmp_path / "tensor", output=tmp_path / "none", **inputs)
        with pytest.raises(AssertionError, match="Found no checkpoint"):
            embed(1, load=tmp_path / "images", output=tmp_path / "none", **inputs)
        legacy = {"ckpt-format": "torch", "train-iters": 1, "save-interval": 1, "eval-iters": 0}
        pretrain(script, 1, options | legacy | {"save": tmp_path / "legacy"})
        with pytest.raises(AssertionError, match="--ckpt-convert-format torch_dist"):
            embed(1, load=tmp_path / "legacy", output=tmp_path / "none", **inputs)
        assert not list(tmp_path.glob("none*"))


def test_a_script_of_ones_own_starts_megatron_and_gives_negatives_in_any_form():
    class Identity(torch.nn.Module):
        model_type = None

        def set_input_tensor(self, _):
            pass

    # Each query is nearest to its own hard negative, and then to its positive.
    queries = torch.eye(7)
    dataset = [{"q": x, "p": 2 * x, "n": 3 * x} for x in queries]
    forms = [
        lambda x: {"passages": x["p"], "negatives": [x["n"]]},
        lambda x: {"passages": x["p"], "negatives": x["n"][:, None]},
        lambda x: {"passages": torch.stack([x["p"], x["n"]], 1).flatten(0, 1)},
    ]

    def work(rank):
        sys.argv = ["script", *flags(TINY)]
        with cpu_mode():
            args = parse_and_validate_args(args_defaults={"tokenizer_type": "NullTokenizer"})
            config = gpt_config_from_args(args)
            set_run_config(pretrain_cfg_container_from_args(get_args(), config))
            initialize_megatron()
            assert parallel_state.get_data_parallel_world_size() == 2
            (model := Identity()).config = config.transformer
            for form in forms:

                def forward_step(data, _, form=form):
                    return next(data), lambda x: {"queries": x["q"], **form(x)}

                recall = ValidationRecall(mpcl.RetrievalLoss(), forward_step, dataset, ks=(1, 2))
                state = SimpleNamespace(iteration=0)
                context = SimpleNamespace(model=[model], train_state=state, total_loss_dict={})
                recall.on_eval_end(context)
                assert list(context.total_loss_dict.values()) == [0, 1, 1, 1] and model.training
            with pytest.raises(ValueError, match="one tensor with the 3 rows"):
                embed_dataset(forward_step, model, dataset, micro_batch_size=3)
            for shard in (dataset[rank:6:2], dataset[: 5 + rank]):
                with pytest.raises(mpcl.RankMismatchError, match="the same, whole dataset"):
                    embed_dataset(forward_step, model, shard, micro_batch_size=3)

    run_ranks(2, work, timeout=60)
