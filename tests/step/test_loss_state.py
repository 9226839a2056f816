"""The stored formats of a loss's state."""

from pathlib import Path

import pytest
import torch

import mpcl
from mpcl.comm import Peers
from mpcl.step.loss_state import load_saved_state
from tests.harness.stateful import OwnRows

SAMPLE = Path(__file__).with_name("loss-state-format-2.pt")


def test_a_state_by_rank_opens_on_as_many_ranks_and_no_other_number():
    loss, stored = mpcl.whole_batch(OwnRows(3)), torch.load(SAMPLE)
    for rank in range(2):
        load_saved_state(loss, stored, Peers(rank=rank, size=2))
        assert torch.equal(loss.fn.last, torch.full((2, 3), 1.0 + rank))
    with pytest.raises(
        ValueError, match="differs between 2 data-parallel ranks, and there are now 1"
    ):
        load_saved_state(loss, stored, Peers())
    with pytest.raises(ValueError, match=r"has format 3. Upgrade mpcl"):
        load_saved_state(loss, stored | {"mpcl_format": 3}, Peers())
