"""DINO with a Sinkhorn teacher and the KoLeo term, as in DINOv2 (arXiv:2304.07193)."""

import torch
import torch.nn.functional as F

import mpcl


def koleo(features):
    def closeness(row, column):
        is_itself = row["index"][:, None] == column["index"]
        return (-torch.cdist(row["x"], column["x"])).masked_fill(is_itself, -torch.inf)

    side = {"x": F.normalize(features), "index": mpcl.global_index(features)}
    nearest = -mpcl.reduce_pairs(closeness, side, side, reduce="max")
    return -mpcl.global_mean((nearest + 1e-8).log())


def dino(student_a, student_b, teacher_a, teacher_b, features):
    """The heads' scores on two views, and the student's features of one."""
    targets = mpcl.sinkhorn(torch.cat([teacher_b, teacher_a]), epsilon=0.05)
    log_p = (torch.cat([student_a, student_b]) / 0.1).log_softmax(1, dtype=targets.dtype)
    return -mpcl.global_mean((targets * log_p).sum(1)) + 0.1 * koleo(features)


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(dino), lambda a, b, _: (a, b, a.detach(), b.detach(), a))
