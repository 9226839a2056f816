"""A step of sentence-transformers' trainer on MiniLM, with its losses and with mpcl's."""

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
from mpcl.tools.bench.meters import free_bytes, keep_freed_memory, peak_tensor_bytes, seconds

with needs_extra("sentence-transformers"):
    import sentence_transformers as theirs
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    from mpcl.integrations import sentence_transformers as ours

MODEL, MINI_BATCH = "sentence-transformers/all-MiniLM-L6-v2", 32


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
    """Dropout is on for the times, and off for the gradients. Ratios are medians over the turns."""
    keep_freed_memory()
    model = theirs.SentenceTransformer(MODEL, device=str(device))
    data, cached = Dataset.from_dict(docstring_pairs(rows)), {"mini_batch_size": MINI_BATCH}
    contenders = {
        "its cached loss": (theirs, losses.CachedMultipleNegativesRankingLoss(model, **cached)),
        "its uncached loss": (theirs, losses.MultipleNegativesRankingLoss(model)),
        "mpcl keep=0": (ours, ours.CachedMultipleNegativesRankingLoss(model, **cached, keep=0)),
        "mpcl keep=all": (
            ours,
            ours.CachedMultipleNegativesRankingLoss(model, **cached, keep="all"),
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        steps = {name: _step(*x, model, data, folder, device) for name, x in contenders.items()}
    peer, peaks = next(iter(steps)), dict[str, float]()
    for name in list(steps):
        # The peer holds one mini-batch's graph, and its uncached loss all of them. The factor is
        # for the other column and the allocator's slack.
        if "uncached" in name and 2 * peaks[peer] * rows / MINI_BATCH > free_bytes(device):
            del steps[name]
            yield f"{name} would not fit in memory. Try fewer --rows."
        else:
            peaks[name] = peak_tensor_bytes(steps[name], device)
    turns = [{name: seconds(step, device) for name, step in steps.items()} for _ in range(repeats)]
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    gradients = {name: _gradient(model, step) for name, step in steps.items()}

    threads = torch.get_num_threads()
    yield f"\n{len(data)} pairs in mini-batches of {MINI_BATCH}, {threads} thread(s)"
    yield f"{'':20}{'ms':>10}{'speed':>10}{'peak MiB':>10}{'differs':>10}"
    for name in steps:
        time = statistics.median(turn[name] for turn in turns)
        speed = statistics.median(turn[peer] / turn[name] for turn in turns)
        error = (gradients[name] - gradients[peer]).norm() / gradients[peer].norm()
        yield f"{name:20}{1e3 * time:10.0f}{speed:10.2f}{peaks[name] / 2**20:10.0f}{error:10.1e}"


def _step(
    package: Any, loss: Any, model: Any, data: Any, folder: str, device: torch.device
) -> Callable[[], None]:
    """The trainer's forward and backward on one tokenized batch."""
    options = {"use_cpu": device.type == "cpu", "report_to": []}
    args = theirs.SentenceTransformerTrainingArguments(folder, **options)
    trainer = package.SentenceTransformerTrainer(model, args, data, loss=loss)
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer.data_collator(data.to_list())

    def step() -> None:
        model.zero_grad(set_to_none=False)
        trainer.training_step(model, dict(batch))

    return step


def _gradient(model: torch.nn.Module, step: Callable[[], None]) -> torch.Tensor:
    step()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
