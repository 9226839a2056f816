"""The cost of the two-pass step on a four-layer transformer of width 256, on one CPU thread.

Time is the process's CPU time, as a ratio to one-pass steps that take turns with it. Memory is
the peak of what torch allocates during a step.
"""

import argparse
import statistics
import time
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

import mpcl

WIDTH, LAYERS, TOKENS, PAIRS = 256, 4, 32, 8
MIB = 2**20
LOSS = mpcl.ClipLoss()


class Encoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(1000, WIDTH)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout, "gelu", batch_first=True)
                for _ in range(LAYERS)
            )
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, tokens):
        features = F.normalize(self.layers(self.embedding(tokens)).mean(1))
        return *features.chunk(2), self.log_scale.exp()


def two_passes(model, chunks):
    mpcl.cached_backward(model, LOSS, chunks)


def one_graph(model, chunks):
    """The same gradient in one pass, which keeps every microbatch's activations."""
    a, b, scales = zip(*map(model, chunks), strict=True)
    LOSS(torch.cat(a), torch.cat(b), scales[0]).backward()


def accumulation(model, chunks):
    """One pass in the same memory, whose negatives are one microbatch."""
    for chunk in chunks:
        (LOSS(*model(chunk)) / len(chunks)).backward()


def forward_alone(model, chunks):
    with torch.no_grad():
        for chunk in chunks:
            model(chunk)


def microbatches(count):
    return list(torch.randint(1000, (count, 2 * PAIRS, TOKENS)))


def seconds(step, model, chunks):
    model.zero_grad()
    start = time.process_time()
    step(model, chunks)
    return time.process_time() - start


def peak_bytes(step, model, chunks):
    step(model, chunks[:1])  # the gradients exist already, and do not count
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step(model, chunks)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def report_time(dropout, rounds):
    model, chunks = Encoder(dropout), microbatches(4)
    steps = (two_passes, accumulation, one_graph, forward_alone)
    table = [[seconds(step, model, chunks) for step in steps] for _ in range(rounds + 1)][1:]
    two, accumulated, whole, forward = zip(*table, strict=True)

    def ratio(times, others):
        return statistics.median(x / other for x, other in zip(times, others, strict=True))

    print(
        f"dropout {dropout}: two passes take {statistics.median(two):.2f} s, "
        f"{ratio(two, accumulated):.2f}× accumulation and {ratio(two, whole):.2f}× one graph; "
        f"the extra forward alone makes it {1 + ratio(forward, accumulated):.2f}× accumulation"
    )


def report_memory(count):
    model, chunks = Encoder(0.0), microbatches(count)
    two, whole = (peak_bytes(step, model, chunks) / MIB for step in (two_passes, one_graph))
    cached = 2 * count * 2 * PAIRS * WIDTH * 4 / MIB
    print(
        f"{count} microbatches: two passes peak at {two:.1f} MiB, of which {cached:.1f} are the "
        f"features and their gradients; one graph at {whole:.0f} MiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed turns of each step")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for dropout in (0.0, 0.1):
        report_time(dropout, rounds)
    for count in (4, 40):
        report_memory(count)
