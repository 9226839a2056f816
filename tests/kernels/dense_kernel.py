"""`interface.Kernel` as its docstrings define it, on the whole block at once."""

import torch
import torch.nn.functional as F

from mpcl.kernels import ExpSums


class DenseKernel:
    def __init__(self, features, revisited_logits=0):
        pass

    def softmax_sums(self, block, rows, columns, tally):
        logits, _, _, kept = first_pass(block, 0, tally)
        for sums, dim in ((rows, 1), (columns, 0)):
            if sums is not None:
                peak = logits.where(kept, -1e300).amax(dim, keepdim=True)
                sums.add_(ExpSums(peak.squeeze(dim), (logits - peak).exp().where(kept, 0).sum(dim)))

    def softmax_gradients(self, block, rows, columns, owned, match_gradient, sinks):
        logits, places, matches, kept = roles(block)
        gradient = match_gradient * matches.double()
        for slopes, dim in ((rows, 1), (columns, 0)):
            if slopes is not None:
                gradient += (logits + (slopes.log_weight - slopes.peak).unsqueeze(dim)).exp()
                gradient -= 0 if slopes.offset is None else slopes.offset.unsqueeze(dim)
        gradient = gradient.where(kept, 0)
        if owned is not None:
            gradient[places >= 0] = owned[places[places >= 0]]
        backpropagate(block, gradient, sinks)

    def sigmoid(self, block, bias, tally, sinks):
        logits, places, matches, kept = first_pass(block, bias, tally)
        y, counts = torch.where((places >= 0) | matches, 1, -1), kept | (places >= 0)
        gradient = -y * (-y * logits).sigmoid() * counts
        if sinks is None:
            gradient.zero_()
        else:
            backpropagate(block, gradient, sinks)
        return torch.stack([-(F.logsigmoid(y * logits) * counts).sum(), gradient.sum()])


def roles(block):
    """The logits, each owned entry's place among the owners (else -1), matches, kept entries."""
    dots = block.a @ block.b.T
    places = torch.full(dots.shape, -1)
    for place, row in enumerate(block.owners.rows.tolist()):
        if 0 <= block.owners.start + place < len(block.b):
            places[row, block.owners.start + place] = place
    matches = torch.zeros(dots.shape, dtype=torch.bool)
    for row_ids, column_ids in block.ids:
        matches |= (row_ids[:, None] == column_ids) & (places < 0)
    kept = (places < 0) & ~(matches & block.drop_matches)
    if block.ceiling is not None:
        kept &= dots <= block.ceiling[:, None]
    return block.scale * dots, places, matches, kept


def first_pass(block, bias, tally):
    logits, places, matches, kept = roles(block)
    logits = logits + bias
    if block.owners.logits is not None:
        block.owners.logits[places[places >= 0]] = logits[places >= 0]
    distances = logits - (0 if tally.origin is None else tally.origin[:, None])
    terms = (matches, matches * distances, kept, kept * distances, (kept * distances).T)
    for sums, term in zip(tally, terms, strict=False):
        if sums is not None:
            sums += term.sum(1)
    return logits, places, matches, kept


def backpropagate(block, gradient, sinks):
    sinks.a.addmm_(gradient, block.b)
    sinks.b.addmm_(gradient.T, block.a)
