"""`interface.Kernel` as its docstrings define it, on the whole block at once."""

import torch
import torch.nn.functional as F

from mpcl.kernels import CrossEntropy, Lse, Softmax


class DenseKernel:
    def __init__(self, features, revisited_logits=0):
        pass

    def logsumexp(self, block, rows, columns, sums):
        logits, _, _, kept = first_pass(block, 0, sums)
        for lse, dim in ((rows, 1), (columns, 0)):
            if lse is not None:
                top = logits.where(kept, -1e300).amax(dim, keepdim=True)
                lse.add_(Lse(top.squeeze(dim), (logits - top).exp().where(kept, 0).sum(dim)))

    def cross_entropy(self, label_logits, kept, runs):
        in_run = row_of(runs) == torch.arange(runs.rows)[:, None]
        is_first = in_run & (in_run.cumsum(1) == 1)
        exps = label_logits[:, None].exp() * in_run
        total = exps.sum(2) + kept.sum * kept.max.exp()
        loss = total.log() - (label_logits[:, None] * is_first).sum(2)
        label_grad = (exps / total[..., None] - is_first.double()).sum(1)
        return CrossEntropy(loss, label_grad, Softmax(0 * total, -total.log()))

    def softmax_backward(self, block, rows, columns, label_grad, match_grad, grads):
        logits, places, matches, kept = roles(block)
        grad = match_grad * matches.double()
        for softmax, dim in ((rows, 1), (columns, 0)):
            if softmax is not None:
                grad += (logits + (softmax.log_weight - softmax.max).unsqueeze(dim)).exp()
                grad -= 0 if softmax.offset is None else softmax.offset.unsqueeze(dim)
        grad = grad.where(kept, 0)
        if label_grad is not None:
            grad[places >= 0] = label_grad[places[places >= 0]]
        backpropagate(block, grad, grads)

    def sigmoid_loss(self, block, bias, sums, grads):
        logits, places, matches, kept = first_pass(block, bias, sums)
        y, counts = torch.where((places >= 0) | matches, 1, -1), kept | (places >= 0)
        grad = -y * (-y * logits).sigmoid() * counts
        if grads is not None:
            backpropagate(block, grad, grads)
        return torch.stack([-(F.logsigmoid(y * logits) * counts).sum(), grad.sum()])


def row_of(runs):
    return torch.arange(runs.rows).repeat_interleave(runs.length or runs.lengths)


def roles(block):
    """The logits, each label's column in the runs (else -1), the matches and the kept entries."""
    dots, labels = block.a.features @ block.b.features.T, block.labels
    places, rows = torch.full(dots.shape, -1), row_of(labels.runs)
    for column, place in enumerate(labels.run_columns, labels.first_block_column):
        places[rows[place], column] = place
    matches = torch.zeros(dots.shape, dtype=torch.bool)
    for row_ids, column_ids in block.ids:
        matches |= (row_ids[:, None] == column_ids) & (places < 0)
    kept = (places < 0) & ~(matches & block.drop_matches)
    if block.threshold is not None:
        kept &= dots <= block.threshold[:, None]
    return block.scale * dots, places, matches, kept


def first_pass(block, bias, sums):
    logits, places, matches, kept = roles(block)
    logits = logits + bias
    if block.labels.logits is not None:
        block.labels.logits[places[places >= 0]] = logits[places >= 0]
    shifted = logits - (0 if sums.shift is None else sums.shift[:, None])
    terms = (matches, matches * shifted, ~kept & (places < 0), kept * shifted, (kept * shifted).T)
    for total, term in zip(sums, terms, strict=False):
        if total is not None:
            total += term.sum(1)
    return logits, places, matches, kept


def backpropagate(block, grad, grads):
    grads.a.addmm_(grad, block.b.features)
    grads.b.addmm_(grad.T, block.a.features)
