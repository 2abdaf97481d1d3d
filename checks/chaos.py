"""Kills, stops, forks or interrupts a process, at a random point of a graph's life.

Every ref must give its value or the one right error, the other actors must live on and compile
again, and nothing may leak. In every round, some executions give an odd result or exception.
Some rounds make direct calls instead, beside a graph that recovers.
"""

import argparse
import contextlib
import os
import random
import signal
import threading
from collections import Counter, deque
from typing import Any

import ray

import cgraph
from checks import chaos_calls
from checks.common import add_node, digest, digest_by_ref, into_empty, payload, two_nodes
from checks.oddities import ODDITIES, WITH_TORCH
from checks.strikes import LINK_TIMEOUT, Fault, on_interrupt, patiently
from tests.support import Worker, at, compiled, footprint, inside, wait_until

NODES = ["near", "near", "far", "far"]  # of the driver, then of the three stages
PHASES = {"compile": 0.05, "execute": 0.03, "teardown": 0.01}  # about how long each takes
FAULTS = {
    "interrupt driver": 12,
    "fork driver": 4,
    "fork actor": 4,
    "kill actor": 8,  # the middle one restarts
    "kill driver": 4,
    "pause actor": 3,
    "pause driver": 2,
    "pause node": 2,
    "freeze actor": 0.5,
    "kill node": 0.5,
}
RESTARTS = 2  # the actor that Ray restarts
EXECUTIONS, RESULTS = 40, 120
CALLS_EVERY = 5  # rounds
REFS_EVERY = 20  # rounds. More often would spend the time importing torch into new actors


def make(seed: int, size: int | str) -> Any:
    return WITH_TORCH[size]() if isinstance(size, str) else payload(seed, size)


def build(stages: list[Any], inp: Any, with_torch: bool = False) -> list[Any]:
    """The middle stage relays `first` within its node, and hands `second` on uncopied."""
    first = stages[0].apply.bind(make, inp[0], inp[1])
    second = stages[1].apply.bind(into_empty, first) if with_torch else stages[1].echo.bind(first)
    last = stages[2].echo.bind(second)
    return [last, stages[0].apply.bind(digest, second), stages[2].apply.bind(digest, first)]


def drive(stages: list[Any], fault: Fault, seed: int) -> tuple[int, set[Any]]:
    """Runs in the driver. Returns the number of right results, and the errors."""
    os.environ["CGRAPH_LINK_TIMEOUT"] = str(LINK_TIMEOUT)
    generator, right, errors = random.Random(seed), 0, set()
    signal.signal(signal.SIGUSR1, on_interrupt)
    striker = threading.Thread(target=fault.strike, args=[stages])
    pending: deque[Any] = deque()

    def enter(phase: str) -> None:
        if phase == fault.phase:
            striker.start()

    def settle(arguments: tuple[int, Any], refs: list[Any]) -> None:
        nonlocal right
        for ref, check in zip(refs, (digest, tuple, tuple), strict=True):
            try:
                value = patiently(ref.get, timeout=30)
                assert not isinstance(arguments[1], str), f"no error for {arguments}"
                assert check(value) == digest(payload(*arguments)), "wrong data"
                right += 1
            except cgraph.RayTaskError:
                if not isinstance(arguments[1], str):
                    raise
                right += 1
            except (cgraph.ActorDiedError, cgraph.RayChannelError) as error:
                assert not isinstance(error, TimeoutError), "a ref hung"
                errors.add((isinstance(error, cgraph.ActorDiedError), str(error)))

    uses_refs, pulls = seed % REFS_EVERY == 1, {}
    if uses_refs:
        ray.get(digest_by_ref(stages[0], stages[1], 0, 1))
    enter("compile")
    try:
        graph = patiently(
            compiled, lambda inp: build(stages, inp, uses_refs), _max_inflight_executions=4
        )
    except (ray.exceptions.RayActorError, cgraph.RayChannelError) as error:
        errors.add((isinstance(error, ray.exceptions.RayActorError), str(error)))
    else:
        enter("execute")
        with contextlib.suppress(cgraph.RayChannelError):
            for index in range(EXECUTIONS):
                arguments = index, generator.choice([0, 100, 20_000, 1 << 20])
                if index % 8 == 7:
                    arguments = index, generator.choice([*(WITH_TORCH if uses_refs else ODDITIES)])
                pending.append((arguments, patiently(graph.execute, *arguments)))
                if uses_refs and index % 4 == 0:
                    pulls[arguments] = digest_by_ref(stages[0], stages[1], *arguments)
                if len(pending) > 6:
                    settle(*pending.popleft())
        enter("teardown")
        patiently(graph.teardown)
        while pending:  # an error from `ray.get` may keep this frame, and any results still in it
            settle(*pending.popleft())
    for arguments, pull in pulls.items():
        try:
            assert ray.get(pull, timeout=30) == digest(payload(*arguments)), "wrong tensor"
        except ray.exceptions.RayActorError:
            assert not fault.is_harmless()
    striker.join()
    return right, errors


class Arena:
    def __init__(self, cluster: Any) -> None:
        self.cluster = cluster
        self.names = {node: node for node in NODES}
        self.far_node = next(iter(cluster.worker_nodes))
        self.actors = [*map(self.start, range(len(NODES)))]
        self.pids = [*map(self.pid_of, self.actors)]

    def start(self, index: int) -> Any:
        restarts = -1 if index == RESTARTS else 0
        return Worker.options(**at(self.names[NODES[index]]), max_restarts=restarts).remote()

    def pid_of(self, actor: Any) -> int:
        call = actor.pid.options(max_task_retries=-1).remote()
        return int(ray.get(call, timeout=120))

    def draw(self, generator: random.Random) -> tuple[Fault, list[int]]:
        """Returns a fault, and the actors that it hits."""
        [name] = generator.choices(list(FAULTS), list(FAULTS.values()))
        how, what = name.split()
        stage = generator.randint(2 if how == "freeze" else 1, 3)
        hit = {"driver": [0], "actor": [stage], "node": [2, 3]}[what]
        pids = [self.pids[index] for index in hit]
        if what == "node":
            pids.append(self.far_node.all_processes["raylet"][0].process.pid)
        seconds = {"pause": generator.uniform(0.01, 0.3), "freeze": LINK_TIMEOUT + 3}
        phase = generator.choice(list(PHASES))
        return Fault(name, phase, generator.uniform(0, PHASES[phase]), pids, seconds.get(how)), hit

    def replace(self, fault: Fault, dead: list[int]) -> None:
        if fault.name == "kill node":
            self.cluster.remove_node(self.far_node, allow_graceful=False)
            # Ray may not know yet that the old node is dead, so the new one gets a new name.
            self.names["far"] += "+"
            self.far_node = add_node(self.cluster, self.names["far"])
        for index in dead:
            if index != RESTARTS or fault.name == "kill node":
                self.actors[index] = self.start(index)
        for index in dead:
            self.pids[index] = self.pid_of(self.actors[index])

    def footprints(self) -> list[list[str]]:
        return [inside(actor, footprint, True) for actor in self.actors]

    def play(self, seed: int) -> str:
        fault, hit = self.draw(random.Random(seed))
        # A call to an actor that has no node to restart on would wait, as Ray's do.
        is_direct = seed % CALLS_EVERY == 3 and fault.name != "kill node"
        run, results = (chaos_calls.drive, chaos_calls.RESULTS) if is_direct else (drive, RESULTS)
        call = self.actors[0].apply.remote(run, self.actors[1:], fault, seed)
        try:
            right, errors = ray.get(call, timeout=90)
        except ray.exceptions.RayActorError:
            assert fault.name == "kill driver", fault
            right, errors = 0, set()
        assert is_direct or len(errors) <= 1, f"several causes after {fault}: {errors}"
        if fault.is_harmless():
            assert (right, errors) == (results, set()), (fault, right, errors)
        if fault.name.startswith("kill"):
            assert all(is_death for is_death, _ in errors), (fault, errors)
            self.replace(fault, hit)
        assert ray.get([actor.pid.remote() for actor in self.actors], timeout=60) == self.pids
        with contextlib.suppress(AssertionError):  # the next line says what is left
            wait_until(lambda: not any(self.footprints()), 45)
        assert not any(left := self.footprints()), f"leaked after {fault}: {left}"
        with compiled(lambda inp: build(self.actors[1:], inp)) as graph:
            assert graph.execute(seed, 100)[1].get(timeout=30) == digest(payload(seed, 100))
        return f"{fault.name}{' in calls' * is_direct}, {'felt' if right < results else 'unfelt'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with two_nodes() as cluster:
        arena = Arena(cluster)
        for seed in range(arguments.seed, arguments.seed + arguments.rounds):
            print(f"round {seed}", flush=True)
            outcomes[arena.play(seed)] += 1
        assert not footprint(with_values=True)
    print(f"{outcomes.total()} rounds passed:", dict(sorted(outcomes.items())))


if __name__ == "__main__":
    main()
