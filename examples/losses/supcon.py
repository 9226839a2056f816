"""SupCon (Khosla et al., 2020, arXiv:2004.11362): every row of a row's class is a positive."""

import torch
import torch.nn.functional as F

import mpcl


def supcon(features, labels):
    def logits(row, column):
        is_itself = row["index"][:, None] == column["index"]
        return (row["x"] @ column["x"].T / 0.1).masked_fill(is_itself, -torch.inf)

    def is_positive(row, column):
        same_class = row["label"][:, None] == column["label"]
        return same_class & (row["index"][:, None] != column["index"])

    def positive_logits(row, column):
        return torch.where(is_positive(row, column), logits(row, column), 0)

    side = {"x": F.normalize(features), "label": labels, "index": mpcl.global_index(labels)}
    count = mpcl.reduce_pairs(is_positive, side, side, reduce="sum")
    total = mpcl.reduce_pairs(positive_logits, side, side, reduce="sum")
    losses = mpcl.reduce_pairs(logits, side, side) - total / count.clamp(min=1)
    return mpcl.global_mean(losses[count > 0])


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(supcon), lambda a, b, labels: (torch.cat([a, b]), labels.repeat(2)))
