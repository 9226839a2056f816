"""Trains a small encoder on two noisy views of clustered points, alone or under torchrun."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpcl


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, views, labels):
        return *self.layers(views).unbind(1), labels


def train(loss, arguments, steps=40):
    """`arguments(a, b, labels)` makes the loss's arguments from a microbatch's two views."""
    torch.manual_seed(0)
    model, centres = Encoder(), torch.randn(8, 16)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
    for step in range(steps):
        labels = torch.randint(8, (64,))
        views = centres[labels, None] + torch.randn(64, 1, 16) + 0.3 * torch.randn(64, 2, 16)
        microbatches = zip(views.split(16), labels.split(16), strict=True)
        optimizer.zero_grad()
        value = mpcl.cached_backward(model, loss, microbatches, outputs=lambda x, _: arguments(*x))
        optimizer.step()
        if step % 10 == 9:
            print(f"step {step + 1}: loss {value:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()
