"""open_clip 4.3's own training program, with mpcl's losses and step. It takes the same options.

    pip install '.[train]' 'open_clip_torch[training]==4.3.*'
    python examples/huggingface/open_clip_loop.py
    torchrun --nproc-per-node 2 examples/huggingface/open_clip_loop.py

Without --train-data it fine-tunes a ViT-B/32 on emoji and their names, and logs the held-out
recall after each epoch.
"""

import sys
import tempfile
from pathlib import Path

import open_clip
import torch
from open_clip.task import CLIPTask, SigLIPTask
from open_clip_train import main, train
from PIL import Image

import mpcl
from mpcl.integrations import open_clip as drop_ins

their_step = train._train_step_eager


def create_task(args, *more, **options):
    """A task builds its own loss, so there is no import to change. This alone is exact."""
    task = open_clip.create_task(args, *more, **options)
    old = getattr(task, "loss", None)
    name, place = type(old).__name__, {"rank": args.rank, "world_size": args.world_size}
    if name == "CoCaLoss":
        place |= {"z_loss_weight": old.z_loss_weight, "compute_dtype": old.compute_dtype}
        weights = old.caption_loss_weight, old.clip_loss_weight
        task.loss = drop_ins.CoCaLoss(*weights, old.pad_id, **place)
    elif name in drop_ins.__all__:
        task.loss = getattr(drop_ins, name)(**place)
    if args.device == "cpu":  # open_clip gives DDP device_ids, which a CPU model cannot have
        wrap = task.prepare_distributed
        task.prepare_distributed = lambda device_ids, **options: wrap(**options)
    return task


def step(task, batch, state, optimizer, scaler, autocast, args, loss_scale_fn=None):
    """Under --accum-freq theirs runs each batch twice, and the whole loss once for each batch.

    This runs the loss once, and a batch twice only if its graph does not fit in memory.
    """
    if type(task) not in (CLIPTask, SigLIPTask) or loss_scale_fn:
        return their_step(task, batch, state, optimizer, scaler, autocast, args, loss_scale_fn)
    window = state[0] if state else []
    window.append(task.model_inputs(batch))
    if len(window) < args.accum_freq:
        return None
    report = {}  # what open_clip logs beside the loss

    def outputs(output, _):
        report.update({name: x.detach() for name, x in output.items() if "logit" in name})
        return output

    optimizer.zero_grad()
    with autocast():
        loss = mpcl.cached_backward(
            task.trainable_module, task.loss, window, outputs=outputs, scaler=scaler
        )
    train._finish_eager_train_step(task, optimizer, scaler, args)
    return {"loss": loss}, report, sum(map(task.batch_size, window)), ([], {})


def emoji_options(folder):
    """Writes the pictures and open_clip's two tables. Your own options override these."""
    from mpcl.train.data.emoji import Emoji

    for split in ("train", "eval"):
        lines = ["filepath\ttitle"]
        for n, x in enumerate(Emoji(split)):
            Image.fromarray(x.content).save(path := folder / f"{split}{n}.bmp")
            lines.append(f"{path}\t{x.text}")
        (folder / f"{split}.csv").write_text("\n".join(lines), encoding="utf-8")
    return [
        *("--train-data", f"{folder}/train.csv", "--val-data", f"{folder}/eval.csv"),
        *("--model", "hf-hub:laion/CLIP-ViT-B-32-laion2B-s34B-b79K", "--logs", "runs/open-clip"),
        *("--batch-size", "32", "--accum-freq", "4", "--epochs", "3", "--lr", "1e-5"),
        *("--warmup", "5", "--precision", "amp" if torch.cuda.is_available() else "fp32"),
        *("--device", "cuda" if torch.cuda.is_available() else "cpu"),
    ]


if __name__ == "__main__":
    main.create_task, train._train_step_eager = create_task, step
    with tempfile.TemporaryDirectory() as folder:
        has_data = any(x.startswith("--train-data") for x in sys.argv)
        main.main(([] if has_data else emoji_options(Path(folder))) + sys.argv[1:])
