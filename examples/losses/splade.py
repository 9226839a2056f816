"""SPLADE's ranking loss with its FLOPS term (Formal et al., 2021, arXiv:2107.05720)."""

import mpcl


def flops(weights):
    """The squared mean weight of each term of the vocabulary. The mean is the whole batch's."""
    return mpcl.global_mean(weights, dim=0).square().sum()


def splade(queries, passages):
    losses = mpcl.cross_entropy(lambda q, p: q @ p.T, queries, passages)
    return mpcl.global_mean(losses) + 0.05 * flops(queries) + 0.03 * flops(passages)


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(splade), lambda a, b, _: (a.relu().log1p(), b.relu().log1p()))
