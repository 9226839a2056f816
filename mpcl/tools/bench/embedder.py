"""A step of sentence-transformers' trainer on MiniLM, beside mpcl's trainer."""

import ast
import inspect
import random
import statistics
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from mpcl.extras import needs_extra
from mpcl.step.checks import FIRST_AUDITS
from mpcl.tools.bench.meters import free_bytes, keep_freed_memory, peak_tensor_bytes, seconds

with needs_extra("sentence-transformers"):
    import sentence_transformers as theirs
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    from mpcl.integrations import sentence_transformers as ours

MODEL, MICROBATCH, ONE_LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 32, 48


def docstring_pairs(count: int) -> dict[str, list[str]]:
    """Real texts of mixed length that every Python has: a docstring's first line, and the rest."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                summary, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
                if rest:
                    pairs[summary] = inspect.cleandoc(rest)
    chosen = random.Random(0).sample(sorted(pairs), min(count, len(pairs)))
    return {"anchor": chosen, "positive": [pairs[summary] for summary in chosen]}


def table(rows: int, repeats: int, device: torch.device) -> Iterator[str]:
    keep_freed_memory()
    mixed = docstring_pairs(rows)
    yield from _table("mixed lengths", mixed, None, repeats, device)
    long = {name: [f"{x} " * ONE_LENGTH for x in texts] for name, texts in mixed.items()}
    yield from _table(f"{ONE_LENGTH} tokens each", long, ONE_LENGTH, repeats, device)


def _table(
    title: str, pairs: Any, length: int | None, repeats: int, device: torch.device
) -> Iterator[str]:
    """Dropout is on for the times, and off for the gradients. Ratios are medians over the turns."""
    model, data = theirs.SentenceTransformer(MODEL, device=str(device)), Dataset.from_dict(pairs)
    model.max_seq_length = length or model.max_seq_length
    uncached = losses.MultipleNegativesRankingLoss(model)
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=MICROBATCH)
    contenders: dict[str, Any] = {
        "its cached loss": (theirs, cached, {}),
        "its uncached loss": (theirs, uncached, {}),
        "mpcl": (ours, uncached, {}),
        "mpcl cached keep=0": (ours, cached, {"keep": 0}),
    }
    with tempfile.TemporaryDirectory() as folder:
        steps = {n: _step(x, y, z, data, folder, device) for n, (x, y, z) in contenders.items()}
    peaks: dict[str, float] = {}
    for name in list(steps):
        # The cached loss holds one microbatch's graph, and the uncached all of them. The factor is
        # for the other column and the allocator's slack.
        needed = 2 * max(peaks.values(), default=0) * len(data) / MICROBATCH
        if "uncached" in name and needed > free_bytes(device):
            del steps[name]
            yield f"{name} would not fit in memory. Try fewer --rows."
            continue
        for _ in range(FIRST_AUDITS if name == "mpcl" else 0):  # until keep="auto" has settled
            steps[name]()
        peaks[name] = peak_tensor_bytes(steps[name], device)
    peer = "its uncached loss" if "its uncached loss" in steps else "its cached loss"
    turns = [{name: seconds(step, device) for name, step in steps.items()} for _ in range(repeats)]
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    gradients = {name: _gradient(model, step) for name, step in steps.items()}

    threads = torch.get_num_threads()
    yield f"\n{len(data)} pairs of {title}, {threads} thread(s), against {peer}"
    yield f"{'':20}{'ms':>10}{'speed':>10}{'peak MiB':>10}{'differs':>10}"
    for name in steps:
        time = statistics.median(turn[name] for turn in turns)
        speed = statistics.median(turn[peer] / turn[name] for turn in turns)
        error = (gradients[name] - gradients[peer]).norm() / gradients[peer].norm()
        yield f"{name:20}{1e3 * time:10.0f}{speed:10.2f}{peaks[name] / 2**20:10.0f}{error:10.1e}"


def _step(
    package: Any, loss: Any, options: Any, data: Any, folder: str, device: torch.device
) -> Callable[[], None]:
    """The trainer's forward and backward on one tokenized batch."""
    model, use_cpu = loss.model, device.type == "cpu"
    args = theirs.SentenceTransformerTrainingArguments(folder, use_cpu=use_cpu, report_to=[])
    trainer = package.SentenceTransformerTrainer(model, args, data, loss=loss, **options)
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer.data_collator(data.to_list())

    def step() -> None:
        model.zero_grad(set_to_none=False)
        trainer.training_step(model, dict(batch))

    return step


def _gradient(model: torch.nn.Module, step: Callable[[], None]) -> torch.Tensor:
    step()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
