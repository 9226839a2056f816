"""One rank's part in a training job, from joining the others to the export."""

import logging
import math
import time
from contextlib import ExitStack, closing
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from tqdm.contrib.logging import logging_redirect_tqdm

from mpcl.train import apex
from mpcl.train.batches import to_device
from mpcl.train.checkpoint import Checkpoints, find_latest
from mpcl.train.config import Config
from mpcl.train.data import Dataset, split_batch
from mpcl.train.engines import open_engine
from mpcl.train.errors import JobError
from mpcl.train.evaluate import evaluate
from mpcl.train.export import export_model
from mpcl.train.layout import describe
from mpcl.train.loss import build_loss
from mpcl.train.metrics import Metrics
from mpcl.train.model import Model
from mpcl.train.output import lock, refuse_inputs_in_output, set_results_aside
from mpcl.train.pretrained import build_tokenizer
from mpcl.train.ranks import from_every_rank, gather_bytes, joined, together


def train(config: Config) -> None:
    logger = logging.getLogger("mpcl")
    logger.setLevel(logging.INFO)  # for what the first step kept
    logger.propagate = False
    with joined(config.engine) as device, ExitStack() as cleanup, logging_redirect_tqdm([logger]):
        Job(config, device, cleanup).run()


class Job:
    def __init__(self, config: Config, device: torch.device, cleanup: ExitStack) -> None:
        self.config, self.device = config, device
        self.say(describe(config))
        self.say(f"device   {_describe_device(device)}")
        output = Path(config.output)
        with together():
            refuse_inputs_in_output(config)
            if dist.get_rank() == 0:
                cleanup.enter_context(lock(output))
        self.done, checkpoint = find_latest(config)
        with together():
            self.tokenizer = build_tokenizer(config.model)
            self.data = Dataset(config.data, config.task, self.tokenizer)
            self.loss = build_loss(config).to(device)
            # Evaluation and export use a plain copy, so they are the same for every engine.
            self.whole_model = Model(config).eval()
        if self.data.size is not None:
            self.say(f"data     {self.data.size:,} training records")
        self.engine = cleanup.enter_context(open_engine(config, self.loss, device))
        self.batches = self.data.training_batches(
            rows=config.local_rows,
            rank=self.engine.replica,
            world_size=config.engine.replicas,
            seed=config.seed,
            pin_memory=device.type == "cuda",
        )
        cleanup.enter_context(closing(self.batches))

        torch.manual_seed(config.seed * config.engine.ranks + dist.get_rank())
        self.checkpoints = Checkpoints(
            config, self.engine, device, loss=self.loss, data=self.batches
        )
        if checkpoint is not None:
            self.checkpoints.resume(checkpoint)
            self.say(f"resuming from {checkpoint}")
        if self.done == config.steps:
            self.say(f"already finished at step {self.done}; raise steps to train on")
        self.metrics: Metrics | None = None
        with together():
            if dist.get_rank() == 0:
                if checkpoint is None and (earlier := set_results_aside(output)):
                    self.say(f"moved the results of an earlier job to {earlier}")
                metrics = Metrics(output, self.done, config.steps)
                self.metrics = cleanup.enter_context(closing(metrics))

    def run(self) -> None:
        config = self.config
        if self.done == 0:
            self.evaluate(0)
        for step in range(self.done + 1, config.steps + 1):
            self.step(step)
            is_last = step == config.steps
            saves = config.save_every and (is_last or step % config.save_every == 0)
            if saves or is_last:
                self.check_weights(step)
            # Before the save: a job that resumes from this step will not come back to it.
            if is_last or (config.eval_every and step % config.eval_every == 0):
                self.evaluate(step)
            if saves:
                self.checkpoints.save(step)
        self.finish()

    def step(self, step: int) -> None:
        config, started = self.config, time.perf_counter()
        with together():
            batch = to_device(next(self.batches), self.device)
        learning_rate = config.learning_rate(step)
        value = self.engine.step(split_batch(batch, config.batch.microbatch), learning_rate)

        # In every engine the last rank is on the last stage, where the loss is.
        mine: dict[str, float] = {"unreadable": self.batches.unreadable}
        if value is not None and dist.get_rank() == config.engine.ranks - 1:
            stats = {name: x.item() for name, x in self.loss.stats.items() if x.numel() == 1}
            mine |= stats | {"loss": value.item()}
        reports = from_every_rank(mine)
        figures = reports[-1] | {
            "unreadable": sum(report["unreadable"] for report in reports[: config.engine.replicas]),
            "lr": learning_rate,
            "rows_per_second": config.batch.size / (time.perf_counter() - started),
        }
        if not math.isfinite(figures["loss"]):
            raise JobError(
                f"the loss is {figures['loss']} at step {step}. Lower optimizer.lr, or keep the "
                "loss's inputs by setting loss.options.dump_dir"
            )
        if self.metrics:
            self.metrics.log_step(step, figures)

    def check_weights(self, step: int) -> None:
        """The loss is from before the update, so it shows a spoilt weight one step late."""
        weights = self.engine.weights()
        with together():
            for name, weight in weights.items():
                if not weight.isfinite().all():
                    raise JobError(
                        f"{name} is not finite after step {step}, which is not saved. "
                        "Lower optimizer.lr"
                    )

    def evaluate(self, step: int) -> None:
        if self.data.has_evaluation:
            scores = evaluate(self.gather_model(), self.data, self.config, self.device)
            self.whole_model.cpu()
            if self.metrics and scores:
                self.metrics.log_evaluation(step, scores)

    def finish(self) -> None:
        model = self.gather_model()
        with together():
            if self.metrics:
                from mpcl.train.report import draw_report  # only one rank needs matplotlib

                self.metrics.close()
                weights = export_model(model, self.tokenizer, self.config)
                picture = draw_report(model, self.data, self.config, self.device)
                self.say(f"weights  {weights}\nmetrics  {self.metrics.path}\npicture  {picture}")

    def gather_model(self) -> Model:
        weights = self.engine.weights()
        if self.config.engine.stages > 1:
            # DeepSpeed's parameters share one buffer, which safetensors refuses.
            mine = safetensors.torch.save({name: x.clone() for name, x in weights.items()})
            for stage in gather_bytes(mine, self.engine.pipeline_group):
                weights |= safetensors.torch.load(stage)
        self.whole_model.load_state_dict(weights)
        return self.whole_model.to(self.device)

    def say(self, text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)


def _describe_device(device: torch.device) -> str:
    found = apex.find_apex()
    where = "GPUs, over NCCL"
    if device.type == "cpu":
        where = "the CPU, over gloo (GPUs are used if there is one for each rank)"
    if apex.is_fused(device):
        return f"{where}, with apex's fused Adam and LayerNorm"
    return f"{where}. apex is {found.value}" if found.is_problem else where
