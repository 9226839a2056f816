"""An in-batch softmax with the logQ correction (Yi et al., RecSys 2019)."""

import torch

import mpcl


def sampled_softmax(users, items, item_ids, log_q):
    """`log_q` is the log of the probability with which each item is drawn into a batch."""

    def score(row, column):
        is_another = row["index"][:, None] != column["index"]
        is_repeat = is_another & (row["id"][:, None] == column["id"])
        return (row["x"] @ column["x"].T - column["log_q"]).masked_fill(is_repeat, -torch.inf)

    pair = {"id": item_ids, "index": mpcl.global_index(users)}
    columns = pair | {"x": items, "log_q": log_q}
    return mpcl.global_mean(mpcl.cross_entropy(score, pair | {"x": users}, columns))


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(sampled_softmax), lambda a, b, ids: (a, b, ids, -(ids + 1.0).log()))
