import json
import re

import pytest

from mpcl.tools.train import main
from mpcl.train.config import Config
from mpcl.train.config_file import dotted_keys, load_config
from mpcl.train.errors import JobError
from mpcl.train.layout import describe
from tests.harness.docs import ROOT

CLEAN = """\
output: runs/café
optimizer:
  lr: 0.0001
  warmup_steps: 1000
loss:
  name: clip
  options:
    label_smoothing: 0.1
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "# A title\n---\n" + CLEAN.replace("\n", "  \n\n") + "model:\n",
        CLEAN.replace("0.0001", "1e-4").replace("0.1", "1E-1").replace("1000", "1e3"),
        CLEAN.replace("0.0001", "'1e-4'").replace("1000", "1_000"),
        CLEAN.replace("1000", "01000").replace("clip", "CLIP"),
        CLEAN.replace("lr: 0.0001", "<<: {lr: 1e-4, warmup_steps: 5}"),
    ],
)
def test_untidy_files_read_like_the_clean_one(load, content):
    config = load(content)
    assert config == load(CLEAN)
    assert (config.optimizer.lr, config.loss.options) == (1e-4, {"label_smoothing": 0.1})


@pytest.mark.parametrize("text", ["no", "007", "1e-4", "none", "2024-01-02", "1:30"])
def test_text_stays_text(load, text):
    assert load(f"data: {{text_column: {text} }}").data.text_column == text


@pytest.mark.parametrize("text", ["query: ", "a #b", "[x", "'q'", "$(x) %h\\n", "a=b", ""])
def test_an_override_of_text_arrives_unchanged(load, text):
    assert load(CLEAN, f"data.query_prefix={text}").data.query_prefix == text


def test_null_gives_text_its_default_unless_quoted(load):
    data = load("data: {text_column: null, query_prefix: ~, passage_prefix: 'null'}").data
    assert (data.text_column, data.query_prefix, data.passage_prefix) == ("title", "", "null")
    assert load(CLEAN, "output=null").output == "runs/job"


def test_a_tilde_in_a_path_is_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "zero.json").write_text('{"bf16": {"enabled": "auto"}}')
    paths = ["output=~/a", "model.pretrained=~/b", "model.text.tokenizer=~/c"]
    config = load("engine: {name: zero, deepspeed: ~/zero.json}", "loss.name=retrieval", *paths)
    found = [config.output, config.model.pretrained, config.model.text.tokenizer]
    assert found == [str(tmp_path / name) for name in "abc"]
    assert "bf16" in config.engine.deepspeed


def test_megatron_says_that_it_ignores_deepspeeds_settings(load):
    assert "ignores" not in describe(load(CLEAN))
    assert "ignores engine.deepspeed" in describe(load("engine: {deepspeed: {dump_state: no}}"))


def test_overrides_reach_numbers_lists_and_options(load):
    overrides = ["optimizer.lr=3e-4", "data.crops=[{count: 3, size: 8}]", "loss.options.timeout=5"]
    config = load(CLEAN + "data: {eval: val.tsv}", *overrides, "data.eval=null")
    assert (config.optimizer.lr, config.optimizer.warmup_steps) == (3e-4, 1000)
    assert [(crop.count, crop.size) for crop in config.data.crops] == [(3, 8)]
    assert config.loss.options == {"label_smoothing": 0.1, "timeout": 5}
    assert config.data.eval is None


LAUGHS = "loss:\n options:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("warmup", "warmpu"), "unknown key .* 'optimizer.warmup_steps'"),
        ("lr: 1", "unknown key 'lr'; did you mean 'optimizer.lr'"),
        ("data:\n crops: [{count: 2, sise: 8}]", "data.crops.0.sise.; did you mean 'size'"),
        ("report_to: wandb", "unknown key 'report_to'$"),
        ("loss: {name: clip}\nbatch: {once: true}", "batch.once needs the loss siglip"),
        ("data: {max_unreadable: 120%}", "a share below 100%"),
        (CLEAN + "output: b", "job.yaml:9: .* output is set twice"),
        (CLEAN.replace("0.0001", "0,0001"), "optimizer.lr: .* number.* got '0,0001'"),
        (CLEAN.replace("0.0001", "nan"), "optimizer.lr: .* finite"),
        (CLEAN.replace("  lr", "\tlr"), "job.yaml:3: not valid YAML"),
        (CLEAN + "---\nsteps: 1", "job.yaml:9: not valid YAML: expected a single document"),
        (CLEAN.encode("cp1252"), "job.yaml:1: not UTF-8"),
        (CLEAN + "\0", "job.yaml:9: not text"),
        ("", "job.yaml:1: expected settings"),
        ("#" * 300_000, "at most 256 KiB"),
        ("steps: " + "[" * 100_000, "job.yaml: .* at most 16 levels"),
        ("loss: {options: &a {again: *a}}", "job.yaml:1: .* recursive"),
        ("loss: {options: " + "{a: " * 16 + "}" * 17, "at most 16 levels"),
        (LAUGHS, "at most 10,000 values"),
        ("engine: {ranks: 4, stages: 3}", r"engine.ranks \(4\) must be a multiple"),
        ("engine: {ranks: 3}", r"batch.size \(512\) must be a multiple of 192"),
        ("engine: {name: zero, ranks: 2, stages: 2}", "set engine.stages=1"),
        ("engine: {ranks: 4, stages: 4}", "stages without layers"),
        ("engine: {name: pipeline, deepspeed: {zero_optimization: {stage: 2}}}", "0 or 1, not 2"),
        ("steps: yes", "steps: .* integer.* got 'yes'"),
        ("optimizer: {lr: true}", "optimizer.lr: .* number.* got 'true'"),
        ("optimizer: {lr: 1, min_lr: 2}", "min_lr .* must not exceed lr"),
        ("engine: {deepspeed: absent.json}", "absent.json: No such file"),
        ("model: {pretrained: bert}", "needs loss.name=retrieval and engine.name=zero"),
        ("model: {text: {heads: 5}}", r"model.text: width \(128\) must be a multiple"),
        ("data: {image_size: 30}", "images of 30 pixels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(load, content, message):
    with pytest.raises(JobError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "unknown key 'optimiser'; did you mean 'optimizer'"),
        ("optimizer.l=1", "unknown key 'optimizer.l'"),
        ("data.crops=[{count: 2}", "data.crops=[{count: 2}:1: not valid YAML"),
        ("steps", "expected key=value"),
        ("steps.more=1", "steps"),
        ("steps=0", "steps: input should be greater than 0"),
        ("loss.options.exchnage=ring", "did you mean 'exchange'"),
        ("loss.options.exchange=star", "loss.options: exchange must be"),
    ],
)
def test_a_bad_override_ends_the_command(capsys, override, message):
    assert main([str(ROOT / "configs/demo.yaml"), override, "--dry-run"]) == 1
    assert message in capsys.readouterr().err


def test_deepspeed_json_is_found_beside_the_config(load, tmp_path):
    settings = {"train_batch_size": "auto", "zero_optimization": {"stage": 2, "size": 5e8}}
    (tmp_path / "zero.json").write_text(json.dumps(settings, indent="\t"), encoding="utf-8-sig")
    config = load("engine: {name: zero, deepspeed: zero.json}")
    assert config.engine.deepspeed == settings


def test_the_rate_warms_up_and_decays(load):
    config = load("steps: 6\noptimizer: {lr: 4, min_lr: 2, warmup_steps: 2}")
    rates = [config.learning_rate(step) for step in range(1, 7)]
    assert rates == pytest.approx([2, 4, 4, 3 + 0.5**0.5, 3, 3 - 0.5**0.5])


def test_the_docs_list_every_key():
    keys = [key for key in dotted_keys(Config) if key.split(".")[0] != "data"]
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    assert leaves <= {key for row in rows for key in re.findall("`(.*?)`", row)}
