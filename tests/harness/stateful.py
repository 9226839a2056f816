"""Losses with state that a checkpoint must hold, on two towers' features."""

import torch
from torch import nn

import mpcl


class OwnRows(nn.Module):
    """Its further negatives are this rank's last texts, so its state differs between ranks."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("last", torch.zeros(2, width))

    def forward(self, image_features, text_features, logit_scale):
        columns = torch.cat([text_features, self.last.to(text_features)])
        if self.training:
            self.last = text_features[-2:].detach().to(self.last)
        return softmax_loss(image_features, columns, logit_scale)


def closing_over_a_queue():
    queue = mpcl.Queue(11)

    def function(image_features, text_features, logit_scale, **_):
        columns = torch.cat([text_features, queue.share()])
        queue.push(text_features)
        return softmax_loss(image_features, columns, logit_scale)

    return mpcl.whole_batch(function)


def softmax_loss(rows, columns, scale):
    target = mpcl.global_index(columns)[: len(rows)]
    losses = mpcl.cross_entropy(lambda a, b, s: s * a @ b.T, rows, columns, scale, target=target)
    return mpcl.global_mean(losses)
