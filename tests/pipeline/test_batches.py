"""What a batch may hold, and how each kind of value is cut."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from cgraph.pipeline import Shared, batches
from cgraph.pipeline.config import StageConfig

ROWS = torch.arange(4)
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Frozen:
    values: object
    name: str = "name"


def cut(value, microbatches=2, **config):
    batch = {"rows": ROWS, "value": value}
    sizes = batches.sizes_of(batch, microbatches, StageConfig(**config))
    marked = batches.mark(batch, sizes, "inputs")
    pieces = batches.Cut(marked, sizes, range(len(sizes))).microbatches(ROWS.device)
    assert repr(batches.unwrap(batches.join(pieces).value)) == repr(batches.unwrap(batch))
    return [batches.unwrap(piece.value)["value"] for piece in pieces]


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows,
        lambda rows: rows.numpy(),
        lambda rows: rows.tolist(),
        lambda rows: [f"prompt {row}" for row in rows],
        lambda rows: [{"reward": int(row)} for row in rows],
        lambda rows: [torch.ones(int(row)) for row in rows],
        lambda rows: Frozen(rows),
        lambda rows: Frozen(Pair(rows.tolist(), {"deep": rows.numpy()})),
        lambda rows: [rows, rows * 2, None],
        lambda rows: (rows, rows, rows, rows),
    ],
)
def test_a_value_is_cut_with_its_rows(make):
    assert repr(cut(make(ROWS))) == repr([make(ROWS[:2]), make(ROWS[2:])])


@pytest.mark.parametrize(
    "value", [3, "text", None, (224, 224), torch.tensor(2.0), np.float32(1), torch.float16, []]
)
def test_a_value_that_can_hold_no_rows_goes_to_every_microbatch(value):
    assert cut(value) == [value, value]


@pytest.mark.parametrize(
    "value",
    [
        ["a", "b"],
        ("a", "b", "c", "d"),
        [ROWS] * 4,
        np.ones(3),
        torch.ones(5),
        {1, 2},
        len,
        object(),
    ],
)
def test_a_value_that_may_or_may_not_have_rows_is_refused_unless_it_is_shared(value):
    with pytest.raises((TypeError, ValueError), match=r"inputs\['value'\].*cgraph.pipeline.Shared"):
        cut(value)
    assert repr(cut(Shared(value))) == repr([value, value])


def test_rows_stay_together_across_replicas_and_microbatches():
    config = StageConfig(replicas=2, rows_together=3)
    assert batches.sizes_of(torch.ones(15), 2, config) == [6, 3, 3, 3]
    assert batches.sizes_of(torch.ones(3), 2, config) == [3, 0, 0, 0]
