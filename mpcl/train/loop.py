"""One rank's part in a training job, from joining the others to the export."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm.contrib.logging import logging_redirect_tqdm

from mpcl.comm import all_sum, gather_objects, resolve
from mpcl.train import apex
from mpcl.train.checkpoint import Checkpoints, check_data, find_latest
from mpcl.train.config import Config
from mpcl.train.data import Batch, Dataset, TrainingBatches, split_batch
from mpcl.train.engines import open_engine
from mpcl.train.errors import JobError
from mpcl.train.evaluate import evaluate
from mpcl.train.export import export_model
from mpcl.train.layout import describe
from mpcl.train.loss import build_loss, labels
from mpcl.train.manifest import Manifest
from mpcl.train.metrics import Metrics, read_metrics
from mpcl.train.model import Model, to_device
from mpcl.train.output import lock, refuse_inputs_in_output, set_results_aside
from mpcl.train.pretrained import build_tokenizer, own_pooling
from mpcl.train.ranks import from_every_rank, joined, together
from mpcl.train.stopping import STOPPED, stop_requests, watch_runner


def train(config: Config) -> int:
    """Returns the exit status."""
    logger = logging.getLogger("mpcl")
    logger.setLevel(logging.INFO)  # for what the first step kept
    logger.propagate = False
    runner_has_ended = watch_runner()  # before the start-up, which can take minutes
    with joined(config.engine) as device, ExitStack() as cleanup, logging_redirect_tqdm([logger]):
        return Job(config, device, cleanup).run(runner_has_ended)


class Job:
    def __init__(self, config: Config, device: torch.device, cleanup: ExitStack) -> None:
        _say(describe(config))
        _say(f"device   {_describe_device(device)}")
        output = Path(config.output)
        with together():
            refuse_inputs_in_output(config)
            if dist.get_rank() == 0:
                cleanup.enter_context(lock(output))
        saved = find_latest(config)
        self.done, self.device = saved.step if saved else 0, device
        with together():
            self.config = config = _settled(config, saved)
            self.tokenizer = build_tokenizer(config.model)
            self.data = Dataset(config.data, config.task, self.tokenizer)
            self.loss = build_loss(config).to(device)
            # Evaluation and export use a plain copy, so they are the same for every engine.
            self.whole_model = Model(config).eval()
            shares_cut = self.data.shares_cut() if dist.get_rank() == 0 else {}
            needs_digest = dist.get_rank() == 0 and (saved or config.save_every)
            self.digest = self.data.digest() if needs_digest else None
            if saved and self.digest:
                check_data(saved, self.digest, self.data.count, config)
        if self.data.size is not None:
            _say(f"data     {self.data.size:,} training records")
        for setting, share in shares_cut.items():
            if share:
                length = getattr(config.data, setting)
                _say(f"cut      {share:.1%} of the texts checked, at data.{setting}={length}")
        self.engine = cleanup.enter_context(open_engine(config, self.loss, device))
        self.batches: TrainingBatches | None = None
        if dist.get_rank() < config.engine.replicas:  # only the first stage reads data
            self.batches = self.data.training_batches(
                rows=config.local_rows,
                rank=self.engine.replica,
                world_size=config.engine.replicas,
                seed=config.seed,
                pin_memory=device.type == "cuda",
            )
            cleanup.enter_context(closing(self.batches))

        # Another layout cannot restore the generators, and must not repeat step 1's dropout.
        torch.manual_seed((config.seed + self.done) * config.engine.ranks + dist.get_rank())
        self.checkpoints = Checkpoints(self.engine, self.batches)
        if saved:
            self.checkpoints.resume(saved)
            _say(f"resuming from {saved.folder}")
        if self.done == config.steps:
            _say(f"already finished at step {self.done}; raise steps to train on")
        self.metrics: Metrics | None = None
        with together():
            if dist.get_rank() == 0:
                if not saved and (earlier := set_results_aside(output)):
                    _say(f"moved the results of an earlier job to {earlier}")
                metrics = Metrics(output, self.done, config.steps)
                self.metrics = cleanup.enter_context(closing(metrics))

    def run(self, runner_has_ended: Callable[[], bool]) -> int:
        config = self.config
        # A job that saves nothing has nothing to wait for, and a signal ends it at once.
        never = nullcontext(lambda: False)
        with stop_requests(runner_has_ended) if config.save_every else never as requested:
            self.is_asked_to_stop = requested
            if self.done == 0 or self.owes_evaluation():
                self.evaluate(self.done)
            for step in range(self.done + 1, config.steps + 1):
                is_last = step == config.steps
                stops = self.step(step) and not is_last
                saves = config.save_every and (is_last or stops or step % config.save_every == 0)
                if saves or is_last:
                    self.check_weights(step)
                # A job that must stop leaves its evaluation to the one that resumes.
                if is_last or (config.eval_every and step % config.eval_every == 0 and not stops):
                    self.evaluate(step)
                if saves:
                    self.checkpoints.save(step, self.digest)
                if stops:
                    with together():
                        if self.metrics:
                            self.metrics.close()
                    _say(f"stopped on request after saving step {step}; run again to resume")
                    return STOPPED
            self.finish()
        return 0

    def owes_evaluation(self) -> bool:
        every, output = self.config.eval_every, Path(self.config.output)
        if not every or self.done % every:
            return False
        with together():
            lines = read_metrics(output, "eval") if self.metrics else []
        return not any(from_every_rank(any(line["step"] == self.done for line in lines)))

    def next_batch(self) -> Batch:
        """Later stages get only the loss's labels, from the first: they decode nothing."""
        with together():
            batch = next(self.batches) if self.batches else {}
        if self.config.engine.stages > 1:
            mine = {key: x.tolist() for key, x in labels(self.config, batch).items()}
            first = gather_objects(resolve(self.engine.pipeline_group), mine)[0]
            rows = torch.arange(self.config.local_rows)  # SwAV has no labels to split
            columns = {key: torch.tensor(x).view(len(rows), -1) for key, x in first.items()}
            batch = batch or columns | {"rows": rows}
        return to_device(batch, self.device)

    def step(self, step: int) -> bool:
        """Returns whether any rank has been asked to stop."""
        config, started = self.config, time.perf_counter()
        batch = self.next_batch()
        learning_rate = self.engine.learning_rate(step)
        value = self.engine.step(split_batch(batch, config.batch.microbatch), learning_rate)

        # In every engine the last rank is on the last stage, where the loss is.
        mine: dict[str, float] = {
            "unreadable": self.batches.unreadable if self.batches else 0,
            "stops": self.is_asked_to_stop(),
        }
        if value is not None and dist.get_rank() == config.engine.ranks - 1:
            stats = {name: x.item() for name, x in self.loss.stats.items() if x.numel() == 1}
            mine |= stats | {"loss": value.item()}
        reports = from_every_rank(mine)
        stops = sum(report.pop("stops") for report in reports) > 0
        figures = reports[-1] | {
            "unreadable": sum(report["unreadable"] for report in reports),
            "lr": learning_rate,
            "rows_per_second": config.batch.size / (time.perf_counter() - started),
        }
        if not math.isfinite(figures["loss"]):
            raise JobError(
                f"the loss is {figures['loss']} at step {step}. Lower optimizer.lr, or keep the "
                "loss's inputs by setting loss.options.dump_dir"
            )
        with together():
            if self.metrics:
                self.metrics.log_step(step, figures)
        return stops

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
            with together():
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
                _say(f"weights  {weights}\nmetrics  {self.metrics.path}\npicture  {picture}")

    def gather_model(self) -> Model:
        model, weights = self.whole_model.to(self.device), self.engine.weights()
        stages = resolve(self.engine.pipeline_group or "local")
        for name, whole in model.state_dict().items():  # each is on one stage
            all_sum(stages, whole.copy_(weights[name]) if name in weights else whole.zero_())
        return model


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _settled(config: Config, saved: Manifest | None) -> Config:
    """Fills in what the checkpoint or the pretrained encoder decides."""
    config = config.model_copy(deep=True)
    if config.model.pretrained and "pooling" not in config.model.model_fields_set:
        pooling = saved.settings["model.pooling"] if saved else own_pooling(config.model.pretrained)
        config.model.pooling = pooling
    if saved and saved.format == 1 and config.engine.distributed_optimizer:
        config.engine.distributed_optimizer = False
        _say("engine.distributed_optimizer is off in this run: format 1 holds a plain one")
    return config


def _describe_device(device: torch.device) -> str:
    found = apex.find_apex()
    where = "GPUs, over NCCL"
    if device.type == "cpu":
        where = "the CPU, over gloo (GPUs are used if there is one for each rank)"
    if apex.is_fused(device):
        return f"{where}, with apex's fused Adam and LayerNorm"
    return f"{where}. apex is {found.value}" if found.is_problem else where
