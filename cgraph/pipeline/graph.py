"""Binds the graph of a training step, and that of an evaluation.

Arguments such as `begun` and `after` only pass failures on, so that no stage updates unless all do.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cgraph.actors import ActorHandle
from cgraph.collective import allreduce
from cgraph.nodes import InputNode, MultiOutputNode, ValueNode
from cgraph.pipeline.config import StageConfig
from cgraph.pipeline.layout import StageLayout
from cgraph.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Pass, Schedule
from cgraph.pipeline.ties import TiedWeights

After = dict[ActorHandle, list[ValueNode]]  # what each actor's next call must not run without
Order = list[tuple[int, Pass]]  # each pass, with its stage
# The node of each actor's pass. In place of a pass, None has the gradients of a whole batch's loss.
Made = dict[tuple[ActorHandle, Pass | None], ValueNode]


def _update(actor: ActorHandle, method: str, *arguments: Any) -> ValueNode:
    return actor._run_update.bind(method, *arguments)


def _objective(actor: ActorHandle, method: str, *arguments: Any) -> ValueNode:
    return actor._run_objective.bind(method, *arguments)


@dataclass(frozen=True)
class GraphBuilder:
    """Binds the stages' methods into the graph of a training step or of an evaluation."""

    layout: StageLayout
    schedule: Schedule
    config: StageConfig  # what all stages have in common
    ties: list[TiedWeights]
    transport: Any

    def _actors(self) -> Iterator[ActorHandle]:
        return (actor for replica in self.layout.replicas for actor in replica)

    def _sent(self, node: ValueNode, writer: ActorHandle, reader: ActorHandle) -> ValueNode:
        if writer == reader:
            return node
        on_cpu = [self.layout.descriptions[actor].is_on_cpu for actor in (writer, reader)]
        if on_cpu == [False, True] and self.transport in ("auto", "shm"):
            return node.with_tensor_transport("shm", device="cpu")
        return node.with_tensor_transport(self.transport)

    def _begin(self, inp: InputNode, evaluates: bool) -> After:
        after: After = defaultdict(list)
        count, last = self.schedule.microbatches, len(self.schedule.passes) - 1
        for replica, actors in enumerate(self.layout.replicas):
            for stage, actor in enumerate(actors):
                passed_on = self.layout.passed_on(stage)
                actor._assign_config.bind(
                    replace(self.config, replica=replica, evaluates=evaluates, passed_on=passed_on)
                )
                batch = inp[0] if stage == 0 else None, inp[1] if stage == last else None
                sizes = after[actors[0]][0] if stage else None
                after[actor].append(actor.begin.bind(count, *batch, stage == last, sizes))
        return after

    def _bind_passes(self, order: Order, after: After, made: Made) -> None:
        for actors in self.layout.replicas:
            for stage, step in order:
                actor = actors[stage]
                index = step.chunk * self.schedule.microbatches + step.microbatch
                if step.kind == WEIGHTS:
                    after[actor].append(actor._backward_weights.bind(index, after[actor][0]))
                    continue
                arguments = [after[actor][0]]
                if source := self.schedule.source(stage, step):
                    writer = actors[source[0]]
                    arguments.append(self._sent(made[writer, source[1]], writer, actor))
                elif step.kind == BACKWARD:  # which starts from the loss
                    arguments = [made.get((actor, None), made[actor, step._replace(kind=FORWARD)])]
                made[actor, step] = getattr(actor, step.kind).bind(index, *arguments)

    def _ends(self, made: Made, actor: ActorHandle, kind: str) -> list[ValueNode]:
        """For each microbatch, the last pass of its way forward or back."""
        chunk = self.schedule.chunks - 1 if kind == FORWARD else 0
        return [made[actor, Pass(kind, i, chunk)] for i in range(self.schedule.microbatches)]

    def _loss_of_the_batch(self, made: Made) -> None:
        """Binds a loss over the whole batch.

        The first replica's last stage computes it, from the outputs of all.
        """
        lasts = [actors[-1] for actors in self.layout.replicas]
        leader = lasts[0]
        given = [
            self._sent(
                _objective(actor, "give_outputs", *self._ends(made, actor, FORWARD)), actor, leader
            )
            for actor in lasts
        ]
        results = leader._run_objective.options(num_returns=len(lasts)).bind(
            "loss_of_the_batch", *given
        )
        for actor, gradients in zip(lasts, results if len(lasts) > 1 else [results], strict=True):
            sent = self._sent(gradients, leader, actor)
            made[actor, None] = _objective(actor, "take_output_gradients", sent)

    def _check_across_replicas(self, after: After, made: Made) -> None:
        leader, *others = (actors[-1] for actors in self.layout.replicas)
        if others and self.layout.reduction is None:
            references = [
                _objective(actor, "give_reference", *self._ends(made, actor, FORWARD))
                for actor in others
            ]
            sent = [node.with_tensor_transport("shm", device="cpu") for node in references]
            after[leader].append(_objective(leader, "check_references", after[leader][0], *sent))

    def _passes(self, inp: InputNode, evaluates: bool) -> tuple[After, Made]:
        schedule = self.schedule.forward_only() if evaluates else self.schedule
        order = list(schedule.in_bind_order())
        after = self._begin(inp, evaluates)
        made: Made = {}
        if self.layout.reduction == "batch":
            self._bind_passes([each for each in order if each[1].kind == FORWARD], after, made)
            self._loss_of_the_batch(made)
            self._bind_passes([each for each in order if each[1].kind != FORWARD], after, made)
        else:
            self._bind_passes(order, after, made)
            self._check_across_replicas(after, made)
        return after, made

    def _sum_gradients(self, after: After) -> None:
        """Binds the sums of gradients: over tied copies, and then over replicas."""
        for actors in self.layout.replicas:
            for tie in self.ties:
                owner, holder = actors[tie.owner], actors[tie.holder]
                given = _update(holder, "give_tied_gradients", tie.copies, *after[holder])
                arguments = tie.originals, self._sent(given, holder, owner), *after[owner]
                after[owner] = [_update(owner, "add_tied_gradients", *arguments)]
        if self.config.replicas == 1:
            return
        insists = self.transport in ("nccl", "accelerator")
        for stage, actors in enumerate(zip(*self.layout.replicas, strict=True)):
            copies = frozenset(name for t in self.ties if t.holder == stage for name in t.copies)
            terms = [_update(actor, "give_to_replicas", copies, *after[actor]) for actor in actors]
            sums = allreduce.bind(terms, transport=self.transport if insists else None)
            for actor, total in zip(actors, sums, strict=True):
                after[actor] = [_update(actor, "take_from_replicas", total)]

    def _decide(self, after: After) -> ValueNode:
        """Binds the stages' reports, and the `UpdateDecision` that is made from them.

        Without clipping, the loss is read while earlier stages are still at work.
        """
        first, *others = self.layout.replicas
        leader, clips = first[-1], self.config.clip_grad_norm is not None
        reporters = [*(first if clips else [leader]), *(actors[-1] for actors in others)]
        reports = [self._sent(_update(a, "report", *after.pop(a)), a, leader) for a in reporters]
        return _update(leader, "decide", *reports)

    def _roll_back(self) -> None:
        """Binds each stage's roll-back call.

        These depend on nothing, so they run after a failure too.
        """
        for actor in self._actors():
            actor._roll_back.bind()

    def step(self) -> ValueNode:
        replicas = self.layout.replicas
        with InputNode() as inp:
            after, made = self._passes(inp, evaluates=False)
            ends = [self._ends(made, actors[0], BACKWARD) for actors in replicas]
            self._sum_gradients(after)
            decision = self._decide(after)
            ready = (node for nodes in (*ends, *after.values()) for node in nodes)
            finished = replicas[0][0].finish.bind(decision, *ready)
            losses = {
                a: a.step.bind(a._apply_decision.bind(finished, decision)) for a in self._actors()
            }
            for actor, loss in losses.items():
                actor._end_step.bind(loss)
            for actors in replicas:
                for tie in self.ties:
                    owner, holder = actors[tie.owner], actors[tie.holder]
                    given = _update(owner, "give_tied_weights", tie.originals, losses[owner])
                    _update(
                        holder, "take_tied_weights", tie.copies, self._sent(given, owner, holder)
                    )
            self._roll_back()
        return losses[replicas[0][-1]]

    def evaluation(self) -> MultiOutputNode:
        """Gives each replica's stats, or its outputs."""
        with InputNode() as inp:
            after, made = self._passes(inp, evaluates=True)
            results = []
            for *_, last in self.layout.replicas:
                needed = [*self._ends(made, last, FORWARD), *after[last], made.get((last, None))]
                result = _objective(last, "results", *needed)
                results.append(result.with_tensor_transport("shm", device="cpu"))
            self._roll_back()
        return MultiOutputNode(results)
