"""NeMo 2.0's neighbour exchanges. They take global ranks, and tensors of one shape on both ends."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mpcl.comm import GroupLike, Transfer, never_compiled, resolve, swap


@torch.no_grad()
def neighbour_exchange(
    from_rank: int, to_rank: int, tensor: Tensor, group: GroupLike = None
) -> Tensor:
    """Send a tensor to one rank, and return what another sent, without a gradient.

    Args:
        from_rank: The global rank to receive from.
        to_rank: The global rank to send to.
        tensor: A tensor of any shape, which must be the same on both ends.
        group: A group that holds those ranks, by default the world.

    Examples:
        ```python
        left, right = (rank - 1) % world_size, (rank + 1) % world_size
        from_left = neighbour_exchange(left, right, texts)
        ```
    """
    return neighbour_exchange_with_grad(from_rank, to_rank, tensor, group)


@torch.no_grad()
def neighbour_exchange_bidir(
    left_rank: int,
    right_rank: int,
    tensor_to_left: Tensor,
    tensor_to_right: Tensor,
    group: GroupLike = None,
) -> tuple[Tensor, Tensor]:
    """Send to both neighbours at once, and return `(from_right, from_left)` without a gradient.

    Args:
        left_rank: The global rank of the left neighbour.
        right_rank: The global rank of the right neighbour.
        tensor_to_left: A tensor of any shape, which must be the same on both ends.
        tensor_to_right: Another tensor of any shape, under the same rule.
        group: A group that holds those ranks, by default the world.

    Examples:
        ```python
        from_right, from_left = neighbour_exchange_bidir(left, right, texts, texts)
        ```
    """
    return neighbour_exchange_bidir_with_grad(
        left_rank, right_rank, tensor_to_left, tensor_to_right, group
    )


def neighbour_exchange_with_grad(
    from_rank: int, to_rank: int, tensor: Tensor, group: GroupLike = None
) -> Tensor:
    """[`neighbour_exchange`][], whose backward sends the gradient the other way.

    Examples:
        ```python
        from_left = neighbour_exchange_with_grad(left, right, texts)
        ```
    """
    return _hop(group, [(to_rank, from_rank, tensor)])[0]


def neighbour_exchange_bidir_with_grad(
    left_rank: int,
    right_rank: int,
    tensor_to_left: Tensor,
    tensor_to_right: Tensor,
    group: GroupLike = None,
) -> tuple[Tensor, Tensor]:
    """[`neighbour_exchange_bidir`][], whose backward sends the gradients the other way.

    Examples:
        ```python
        from_right, from_left = neighbour_exchange_bidir_with_grad(left, right, texts, texts)
        ```
    """
    from_right, from_left = _hop(
        group, [(left_rank, right_rank, tensor_to_left), (right_rank, left_rank, tensor_to_right)]
    )
    return from_right, from_left


@never_compiled
def _hop(group: GroupLike, messages: Sequence[tuple[int, int, Tensor]]) -> tuple[Tensor, ...]:
    # The ranks are named, so the world is no mistake here, whatever the layout.
    peers = resolve(dist.group.WORLD if group is None else group)
    places = {peers.global_rank(rank): rank for rank in range(peers.size)}
    if outside := {rank for *ranks, _ in messages for rank in ranks} - places.keys():
        raise ValueError(
            f"rank {min(outside)} is not in the group, which holds {peers.name(places.values())}. "
            "Pass global ranks: torch.distributed.get_global_rank(group, rank)."
        )
    transfers = [Transfer(places[to], places[source], x.shape) for to, source, x in messages]
    return swap(peers, transfers, [x for *_, x in messages])
