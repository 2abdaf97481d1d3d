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
from cgraph.pipeline.layout import Layout
from cgraph.pipeline.roles import Role
from cgraph.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Pass, Schedule
from cgraph.pipeline.ties import Link

After = dict[ActorHandle, list[ValueNode]]  # what each actor's next call must not run without


def _update(actor: ActorHandle, method: str, *arguments: Any) -> ValueNode:
    return actor._run_update.bind(method, *arguments)


@dataclass(frozen=True)
class Recipe:
    layout: Layout
    schedule: Schedule
    role: Role  # what all stages have in common
    ties: list[Link]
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

    def _passes(self, inp: InputNode, evaluates: bool) -> tuple[After, list[list[ValueNode]]]:
        """Also gives each replica's passes that end a microbatch's way."""
        schedule = self.schedule.forward_only() if evaluates else self.schedule
        count, last = schedule.microbatches, len(schedule.passes) - 1
        order = [*schedule.in_bind_order()]
        after: After = defaultdict(list)
        ends = []
        for replica, actors in enumerate(self.layout.replicas):
            for stage, actor in enumerate(actors):
                passed_on = self.layout.passed_on(stage)
                actor._assign_role.bind(
                    replace(self.role, replica=replica, evaluates=evaluates, passed_on=passed_on)
                )
                batch = inp[0] if stage == 0 else None, inp[1] if stage == last else None
                after[actor].append(actor.begin.bind(count, *batch, stage == last))
            made: dict[tuple[int, Pass], ValueNode] = {}
            for stage, step in order:
                actor, index = actors[stage], step.chunk * count + step.microbatch
                if step.kind == WEIGHTS:
                    after[actor].append(actor._backward_weights.bind(index, after[actor][0]))
                    continue
                arguments = [after[actor][0]]
                if source := schedule.source(stage, step):
                    arguments.append(self._sent(made[source], actors[source[0]], actor))
                elif step.kind == BACKWARD:
                    arguments = [made[stage, step._replace(kind=FORWARD)]]
                made[stage, step] = getattr(actor, step.kind).bind(index, *arguments)
            stage, kind, chunk = (
                (last, FORWARD, schedule.chunks - 1) if evaluates else (0, BACKWARD, 0)
            )
            ends.append([made[stage, Pass(kind, index, chunk)] for index in range(count)])
        return after, ends

    def _sum_gradients(self, after: After) -> None:
        """Over tied copies, and then over replicas."""
        for actors in self.layout.replicas:
            for tie in self.ties:
                owner, holder = actors[tie.owner], actors[tie.holder]
                given = _update(holder, "give_tied_gradients", tie.copies, *after[holder])
                arguments = tie.originals, self._sent(given, holder, owner), *after[owner]
                after[owner] = [_update(owner, "add_tied_gradients", *arguments)]
        if self.role.replicas == 1:
            return
        insists = self.transport in ("nccl", "accelerator")
        for stage, actors in enumerate(zip(*self.layout.replicas, strict=True)):
            copies = frozenset(name for t in self.ties if t.holder == stage for name in t.copies)
            terms = [_update(actor, "give_to_replicas", copies, *after[actor]) for actor in actors]
            sums = allreduce.bind(terms, transport=self.transport if insists else None)
            for actor, total in zip(actors, sums, strict=True):
                after[actor] = [_update(actor, "take_from_replicas", total)]

    def _decide(self, after: After) -> ValueNode:
        """Without clipping, the loss is read while earlier stages are still at work."""
        first, *others = self.layout.replicas
        leader, clips = first[-1], self.role.clip_grad_norm is not None
        reporters = [*(first if clips else [leader]), *(actors[-1] for actors in others)]
        reports = [self._sent(_update(a, "report", *after.pop(a)), a, leader) for a in reporters]
        return _update(leader, "decide", *reports)

    def _roll_back(self) -> None:
        """These depend on nothing, so they run after a failure too."""
        for actor in self._actors():
            actor._roll_back.bind()

    def step(self) -> ValueNode:
        replicas = self.layout.replicas
        with InputNode() as inp:
            after, ends = self._passes(inp, evaluates=False)
            self._sum_gradients(after)
            verdict = self._decide(after)
            ready = (node for nodes in (*ends, *after.values()) for node in nodes)
            finished = replicas[0][0].finish.bind(*ready)
            losses = {
                actor: actor.step.bind(_update(actor, "settle", finished, verdict))
                for actor in self._actors()
            }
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
        """Gives each replica's figures, or its outputs."""
        with InputNode() as inp:
            _, ends = self._passes(inp, evaluates=True)
            results = [
                actors[-1]
                ._evaluation_results.bind(*forwards)
                .with_tensor_transport("shm", device="cpu")
                for actors, forwards in zip(self.layout.replicas, ends, strict=True)
            ]
            self._roll_back()
        return MultiOutputNode(results)
