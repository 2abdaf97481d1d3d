"""Models that `torch.distributed.pipelining.pipeline` split."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.nn.functional import cross_entropy

import cgraph
from cgraph.pipeline import Stage, build
from tests.pipeline.support import SGD, WORDS, OneProcess, batch, language_model, layers, load, text
from tests.support import at


class Model(nn.Module):
    """The last part needs a value of the first, an input, and the first's weight."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS)
        self.middle = nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout))
        self.last = nn.Linear(4, 4)
        self.head.weight = self.words.weight

    def forward(self, tokens, mask):
        embedded = self.words(tokens) + torch.arange(5, device=tokens.device)[:, None]
        hidden = self.last(self.middle(embedded).tanh())
        return self.head((hidden + embedded) * mask[..., None]).mT


def inputs_of(seed, rows=6):
    tokens, labels = text(seed, rows)
    return {"mask": (tokens > 0).float(), "tokens": tokens}, labels


def split(model, *before):
    example = inputs_of(0, rows=2)[0]
    points = dict.fromkeys(before, pipelining.SplitPoint.BEGINNING)
    pipe = pipelining.pipeline(copy.deepcopy(model), (example.pop("tokens"),), example, points)
    return [pipe.get_stage_module(index) for index in range(pipe.num_stages)]


def check_training(pipeline, model):
    optimizer = SGD(model.parameters())
    for inputs, labels in map(inputs_of, range(3)):
        optimizer.zero_grad()
        (loss := cross_entropy(model(**inputs), labels)).backward()
        optimizer.step()
        assert pipeline.step(inputs, labels) == pytest.approx(loss.item(), rel=1e-4)


def test_parts_go_to_remote_as_they_are_and_shared_weights_are_tied_unasked(cluster):
    actor, model = cgraph.remote(**at("near"))(Stage), Model()
    stages = [actor.remote(part, SGD, cross_entropy) for part in split(model, "last")]
    with build(stages, 3) as pipeline:
        check_training(pipeline, model)
        with pytest.raises(TypeError, match="inputs as a mapping"):
            pipeline.step(text(0, 6)[0], text(0, 6)[1])
        with pytest.raises(TypeError, match=r"\['mask'\], which the batch lacks"):
            pipeline.step({"tokens": text(0, 6)[0]}, text(0, 6)[1])


@pytest.mark.parametrize(("count", "schedule"), [(4, "1f1b"), (2, "zero_bubble")])
def test_values_reach_parts_that_are_further_on(stages, count, schedule):
    parts = split(model := Model(), "middle", "last", "head")
    stages = load(stages[:count], Stage._cgraph_argument(parts), cross_entropy)
    with build(stages, 3, schedule) as pipeline:
        check_training(pipeline, model)


def test_evaluate_undoes_the_training_mode_that_tracing_wrote_in(stages):
    parts, (inputs, _) = split(model := Model(dropout=0.5), "last"), inputs_of(0)
    with build(load(stages, Stage._cgraph_argument(parts)), 3) as pipeline:
        torch.testing.assert_close(pipeline.evaluate(inputs), model.eval()(**inputs))


class WithLabels(nn.Sequential):
    def forward(self, tokens, labels):
        return cross_entropy(super().forward(tokens), labels)


def test_a_traced_model_may_compute_its_padded_loss_itself(stages):
    alone = OneProcess(parts := language_model(2), cross_entropy)
    points = {"1": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(WithLabels(*parts), text(0, rows=3), split_spec=points)
    parts = Stage._cgraph_argument([*map(pipe.get_stage_module, range(2))])
    with build(load(stages, parts, lambda loss, _: loss), 3) as pipeline:
        for tokens, labels in map(text, range(2)):
            loss = pipeline.step({"tokens": tokens, "labels": labels}, labels)
            assert loss == pytest.approx(alone.step(tokens, labels), rel=1e-4)


class Difference(nn.Sequential):
    def forward(self, left, right):
        return self[1](self[0](right - 2 * left))


def test_inputs_that_the_first_part_takes_may_come_in_order(stages):
    model, inputs = Difference(*layers(2)), batch(0, rows=2)
    pipe = pipelining.pipeline(model, inputs, split_spec={"1": pipelining.SplitPoint.BEGINNING})
    parts = Stage._cgraph_argument([*map(pipe.get_stage_module, range(2))])
    with build(load(stages, parts), 1) as pipeline:
        torch.testing.assert_close(pipeline.evaluate(inputs), model(*inputs))


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(torch.ops.cgraph_tests.double(x))


def test_a_part_may_use_an_operator_that_an_import_registers(stages):
    importlib.import_module("tests.pipeline.operators")  # which the stages have not
    model, (inputs, _) = nn.Sequential(nn.Linear(4, 4), Doubling(4, 4)), batch(0, rows=2)
    pipe = pipelining.pipeline(model, (inputs,), split_spec={"1": pipelining.SplitPoint.BEGINNING})
    parts = Stage._cgraph_argument([*map(pipe.get_stage_module, range(2))])
    with build(load(stages, parts), 1) as pipeline:
        torch.testing.assert_close(pipeline.evaluate(inputs), model(inputs))
