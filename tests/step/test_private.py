"""torch's private names exist in the installed version, and a missing one is named with it."""

import re

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.step import patched, private
from tests.harness.engines.pytorch import sharded
from tests.harness.ranks import run_ranks


def test_the_names_on_tensors_and_nodes():
    x = torch.ones(3, requires_grad=True)
    first, y = private.next_node_number(), x[:2].exp()
    assert private.node_number(y.grad_fn) == first + 1
    assert private.result_dtypes(y.grad_fn) == [torch.float32]
    assert len(list(private.saved_by(y.grad_fn))) == 1
    assert private.base(x[:2]) is x and private.local(x) is x
    private.set_versions([y], [7])
    assert private.version(y) == 7
    hooks = (lambda x: x, lambda x: x)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert private.saved_tensors_hooks() == hooks
    assert private.SHOWS_SAVED_TENSORS or torch.__version__ < "2.13"


@pytest.mark.parametrize(
    ("wrap", "names"), [(DistributedDataParallel, "DDP_NAMES"), (sharded, "UNIT_NAMES")]
)
def test_a_wrapper_that_lacks_a_name_is_refused_with_torchs_version(wrap, names):
    def step():
        mpcl.cached_backward(wrap(nn.Linear(2, 2)), lambda x: x[0].sum(), [torch.ones(1, 2)])

    def work(rank):
        step()
        message = f"torch {re.escape(torch.__version__.split('+')[0])}.* has no _renamed"
        with patched(private, names, "_renamed"), pytest.raises(ImportError, match=message):
            step()

    run_ranks(1, work)
