"""MoCo (He et al., 2020, arXiv:1911.05722): a query's negatives are the keys of earlier steps."""

import torch
import torch.nn.functional as F

import mpcl


class MoCo(torch.nn.Module):
    def __init__(self, length=65536):
        super().__init__()
        self.queue = mpcl.Queue(length)

    def forward(self, queries, keys):
        def score(row, column):
            counts = column["is_queued"] | (column["index"] == row["target"][:, None])
            return (row["x"] @ column["x"].T / 0.2).masked_fill(~counts, -torch.inf)

        keys = F.normalize(keys.detach())  # a momentum encoder's
        x = torch.cat([keys, self.queue.share()])
        self.queue.push(keys)
        index, is_queued = mpcl.global_index(x), torch.arange(len(x), device=x.device) >= len(keys)
        rows = {"x": F.normalize(queries), "target": index[: len(keys)]}
        columns = {"x": x, "index": index, "is_queued": is_queued}
        return mpcl.global_mean(mpcl.cross_entropy(score, rows, columns, target=rows["target"]))


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(MoCo(256)), lambda a, b, _: (a, b), steps=100)
