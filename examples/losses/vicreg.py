"""VICReg (Bardes et al., 2022, arXiv:2105.04906), on the statistics of the whole batch."""

import torch

import mpcl


def vicreg(view_a, view_b):
    rows = mpcl.all_gather(torch.tensor(len(view_a), device=view_a.device))  # of each rank
    total = 25 * mpcl.global_mean((view_a - view_b).square())
    for view in (view_a, view_b):
        centred = view - mpcl.global_mean(view, dim=0)
        mean_over_ranks = mpcl.global_mean((centred.T @ centred)[None], dim=0)
        covariance = mean_over_ranks * len(rows) / (rows.sum() - 1)
        variance = covariance.diag()
        total = total + 12.5 * (1 - (variance + 1e-4).sqrt()).relu().mean()
        total = total + (covariance - variance.diag()).square().sum() / len(variance)
    return total


if __name__ == "__main__":
    from demo import train

    train(mpcl.whole_batch(vicreg), lambda a, b, _: (a, b))
