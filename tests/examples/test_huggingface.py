"""The scripts of examples/huggingface learn, and their updates are those of one dense process."""

import json
import os
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("torchvision")

import open_clip_train.main  # noqa: F401 (imported once here, not by each rank)
import peft
from open_clip.task import TrainingTask
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoProcessor, set_seed

from mpcl.losses import reference
from mpcl.step import patched
from mpcl.tools.bench.meters import keep_freed_memory
from mpcl.train.data.emoji import Emoji
from tests.examples.tiny_models import save_clip, save_open_clip, save_qwen2_vl
from tests.harness.docs import ROOT, free_port
from tests.harness.ranks import run_ranks
from tests.trainers.models import OneProcess

CHANCE = 10 / 728  # of recall@10 among the held-out emoji
LR = 0.01


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(script, options, ranks, results=("before", "after")):
    """As `python` or `torchrun` would. Returns some of the script's variables on each rank."""
    port = free_port()

    def work(_):
        keep_freed_memory()
        dist.barrier()
        dist.destroy_process_group()
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE") if ranks == 1 else ():
            del os.environ[name]
        sys.argv = [script, *options.split()]
        names = runpy.run_path(str(ROOT / "examples/huggingface" / script), run_name="__main__")
        return results(names) if callable(results) else [names[name] for name in results]

    return run_ranks(ranks, work, timeout=400)


@pytest.mark.slow
def test_minilm_learns_from_two_data_sets():
    options = "--records 800 --per_device_train_batch_size 16 --learning_rate 1e-4"
    (before, after), _ = run("text_embedder.py", options, ranks=2)
    assert after > before + 0.01
    assert SentenceTransformer("runs/text-embedder").encode(["a word"]).shape == (1, 384)


@pytest.mark.slow
def test_clip_learns(tmp_path):
    options = f"--model {save_clip(tmp_path / 'clip')} --learning_rate 2e-3"
    (before, after), _ = run("clip_finetune.py", f"{options} --gradient_accumulation_steps 2", 2)
    assert before < 2 * CHANCE and after > 5 * CHANCE
    assert AutoModel.from_pretrained("runs/clip").config.model_type == "clip"


@pytest.mark.slow
def test_a_vision_language_embedder_learns(tmp_path):
    options = f"--model {save_qwen2_vl(tmp_path / 'qwen')} --learning_rate 3e-3"
    ((before, after),) = run("vision_language_lora.py", options, ranks=1)
    assert before < 2 * CHANCE and after > 5 * CHANCE


@pytest.mark.slow
def test_flattened_patches_and_lora_give_the_update_of_one_process(tmp_path):
    folder = save_qwen2_vl(tmp_path / "qwen")
    options = f"""--model {folder} --held_out 7 --max_steps 3 --per_device_train_batch_size 3
        --gradient_accumulation_steps 2 --train_sampling_strategy sequential --optim sgd
        --learning_rate {LR} --lr_scheduler_type constant --max_grad_norm 0"""
    rows, _ = run("vision_language_lora.py", options, 2, lambda x: x["pairs"]("train")[:36])
    processor, base = AutoProcessor.from_pretrained(folder), AutoModel.from_pretrained(folder)
    set_seed(42)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    one, patches = OneProcess(peft.get_peft_model(base, config), LR), set()

    def embed(kind, row):
        """Each alone, so with no padding and no other picture's patches."""
        chat = [{"role": "user", "content": [{"type": kind, kind: row[kind]}]}]
        inputs = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt"
        )
        patches.add(len(inputs.get("pixel_values", ())))
        state = one.model(**inputs).last_hidden_state[0, -1]
        return state / state.norm()

    for window in (rows[:12], rows[12:24], rows[24:]):
        sides = (torch.stack([embed(kind, row) for row in window]) for kind in ("image", "text"))
        one.step(reference.clip_loss(*sides, 20.0))
    assert patches == {0, 16, 24, 36}
    saved = peft.PeftModel.from_pretrained(
        AutoModel.from_pretrained(folder), "runs/vision-language"
    )
    one.check(dict(saved.named_parameters()), 1e-4)


@pytest.mark.slow
def test_open_clips_loop_learns(tmp_path):
    save_open_clip(tmp_path / "clip")
    options = "--model local-dir:clip --name job --workers 0 --lr 3e-3 --batch-size 16"
    run("open_clip_loop.py", options, ranks=1, results=())
    last = (tmp_path / "runs/open-clip/job/checkpoints/results.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["image_to_text_R@10"] > 5 * CHANCE


def dense_open_clip_loss(kind, model, batch):
    output = model(image=batch["image"].double(), text=batch["text"])
    if kind != "coca":
        return (reference.clip_loss if kind == "clip" else reference.siglip_loss)(**output)
    logits, labels = output.pop("logits")[:, :-1].transpose(1, 2), batch["text"][:, 1:]
    captions = torch.nn.functional.cross_entropy(logits, labels, ignore_index=0)
    return reference.clip_loss(**output) + 2 * captions


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clip", "siglip", "coca"])
def test_open_clips_loop_gives_the_update_of_one_process(kind, tmp_path):
    one, lines = OneProcess(save_open_clip(tmp_path / kind, kind), LR), ["filepath\ttitle"]
    emoji = Emoji("train")
    for n in range(36):
        Image.fromarray(emoji[80 * n].content).save(f"{n}.bmp")
        lines.append(f"{n}.bmp\t{emoji[80 * n].text}")
    (tmp_path / "pairs.csv").write_text("\n".join(lines), encoding="utf-8")
    options = f"""--model local-dir:{kind} --train-data pairs.csv --name job --workers 0 --epochs 1
        --batch-size 3 --accum-freq 2 --device cpu --precision fp32 --opt timm/momentum --momentum 0
        --wd 0 --lr {LR} --skip-scheduler {"--siglip" * (kind == "siglip")}"""
    batches, prepare = [], TrainingTask.prepare_batch

    def record(task, batch, **options):  # the pictures are cropped at random
        batches.append({name: x.numpy() for name, x in batch.items()})
        return prepare(task, batch, **options)

    with patched(TrainingTask, "prepare_batch", record):
        first, second = run("open_clip_loop.py", options, 2, lambda _: batches)
    assert len(first) == len(second) == 6
    for start in (0, 2, 4):
        window = first[start : start + 2] + second[start : start + 2]
        batch = {name: torch.cat([torch.tensor(x[name]) for x in window]) for name in window[0]}
        one.step(dense_open_clip_loss(kind, one.model, batch))
    one.check(torch.load("logs/job/checkpoints/epoch_1.pt")["state_dict"], 1e-4)
