"""`mpcl train`: one rank of a launched job, or the command that starts a job on this node."""

import argparse
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch

from mpcl.extras import needs_extra
from mpcl.train.errors import JobError

with needs_extra("train"):
    import psutil

    from mpcl.train.config_file import load_config
    from mpcl.train.data import DataError
    from mpcl.train.deepspeed_file import fit_to_job
    from mpcl.train.estimate import estimate
    from mpcl.train.layout import describe
    from mpcl.train.loss import build_loss
    from mpcl.train.stopping import STOPPED


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mpcl train",
        description="Train from a config file. Outside a launcher, this starts the config's "
        "ranks on this node. Running the same command again resumes.",
    )
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in optimizer.lr=1e-4")
    parser.add_argument("--dry-run", action="store_true", help="print the layout and costs only")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # from the deepspeed runner
    arguments = parser.parse_intermixed_args(argv)
    try:
        config = load_config(arguments.config, arguments.overrides)
        build_loss(config)  # checks its options
        if config.engine.name != "megatron":
            fit_to_job(config)  # names any conflict before a rank starts
        if arguments.dry_run:
            print(describe(config, estimate(config)))
        elif config.engine.ranks > 1 and "RANK" not in os.environ:
            return _start_ranks(config.engine.ranks, argv)
        else:
            with needs_extra("train"):
                from mpcl.train.loop import train
            return train(config)
    except (JobError, DataError) as error:
        sys.stderr.write(f"mpcl train: {error}\n")  # in one piece, since ranks share the stream
        return 1
    return 0


def _start_ranks(count: int, argv: Sequence[str]) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    runner = [sys.executable, "-m", "deepspeed.launcher.runner", "--quiet", "--hostfile="]
    runner += [f"--num_gpus={count}", f"--master_port={port}", "--no_python", "--no_local_rank"]
    # Given --num_gpus, the runner would replace the user's choice of GPUs with the first few.
    environment = dict(os.environ)
    chosen = environment.pop("CUDA_VISIBLE_DEVICES", None)
    restore = [] if chosen is None else ["env", f"CUDA_VISIBLE_DEVICES={chosen}"]
    if not torch.cuda.device_count():
        environment.setdefault("DS_ACCELERATOR", "cpu")  # or the runner warns of it, twice
    if sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rank = [*restore, sys.executable, "-u", "-m", "mpcl", "train", *argv]
    process = subprocess.Popen([*runner, *rank], env=environment)
    asked: list[psutil.Process] = []

    def ask_to_stop(*_: object) -> None:
        """Straight to the ranks: their launcher would allow them only 30 seconds to save."""
        launchers = psutil.Process(process.pid).children()
        ranks = [rank for launcher in launchers for rank in launcher.children()]
        if asked or len(ranks) < count:
            sys.exit(STOPPED)
        asked.extend(ranks)
        for rank in ranks:
            rank.terminate()

    before = signal.signal(signal.SIGTERM, ask_to_stop)
    try:
        status = process.wait()
        if asked and status == -signal.SIGTERM:  # it reached the runner too, which does not wait
            psutil.wait_procs(asked)
        # The runner reports a rank that the signal ended as 256 - 15.
        return STOPPED if asked and status % 256 == 256 - signal.SIGTERM else status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, before)
        if process.poll() is None:
            _end_family(process.pid)


def _end_family(pid: int) -> None:
    """End the runner and all that it started, since it passes no signal on."""
    runner = psutil.Process(pid)
    family = [runner, *runner.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=5)
