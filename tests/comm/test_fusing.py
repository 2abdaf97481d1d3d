from collections import Counter

import pytest
import torch

from cgraph.comm import operations
from cgraph.comm.nesting import Nesting


def test_a_counter_comes_back_with_its_results():
    nesting = Nesting([Counter(a=torch.ones(1), b=torch.zeros(1))])
    [result] = nesting.filled_with([leaf + 5 for leaf in nesting.leaves])
    assert (type(result), result["a"].item(), result["b"].item()) == (Counter, 6, 5)


def test_keys_that_print_alike_are_refused():
    with pytest.raises(ValueError, match="Two keys print alike"):
        Nesting([{torch.zeros(1): torch.ones(1), torch.zeros(1): torch.ones(1)}])


def test_a_loss_does_not_hold_the_gradients_that_went_with_it():
    inputs = [torch.ones(300, 300), torch.tensor(2.0), torch.ones(300)]
    metas = [("float32", (*tensor.shape,), "cpu") for tensor in inputs]
    batches = operations.fuse(inputs, metas)
    results = operations.unfuse(batches, [joined for _, joined, _ in batches], metas)
    torch.testing.assert_close(results, inputs)
    assert (len(batches), results[1].untyped_storage().nbytes()) == (2, 4)
