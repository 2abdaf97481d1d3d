"""Copies to, from and within a simulated GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cgraph.mock_nccl.sim import gpus, memory, order, streams
from cgraph.mock_nccl.sim.order import RaceError, counts, lock
from cgraph.mock_nccl.sim.streams import Queue, Stream

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


def _check_shapes(target: Tensor, source: Tensor) -> None:
    source.expand(target.shape)


def _within(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    queue = streams.current_queue(sources[0].device.index)
    other = streams.current_queue(targets[0].device.index)
    if other is not queue:
        Stream(queue=queue).wait_stream(Stream(queue=other))
    with lock:
        counts["device copies"] += 1
        queue.advance()
        for target, source in zip(targets, sources, strict=True):
            memory.access(queue, source, False, "a copy")
            memory.access(queue, target, True, "a copy")
        pairs = [list(map(memory.on_host, pair)) for pair in zip(targets, sources, strict=True)]
        queue.submit(lambda: [target.copy_(source) for target, source in pairs])
    if other is not queue:
        Stream(queue=other).wait_stream(Stream(queue=queue))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().reshape(-1, 1).contiguous().view(torch.uint8)


def _upload(queue: Queue, target: Tensor, source: Tensor, later: bool) -> None:
    def check_unchanged() -> None:
        if not torch.equal(_bits(source), _bits(data)):
            raise RaceError("Pinned memory changed before the host had waited for its copy.")

    with lock:
        tick = queue.advance()[queue.id]
        data = source.detach().clone()
        memory.access(queue, target, True, "a copy from the host")
        alias = memory.on_host(target)
        queue.submit(lambda: alias.copy_(data))
        if later:
            order.when_seen(queue.id, tick, check_unchanged)


def _download(queue: Queue, target: Tensor, source: Tensor) -> None:
    """Queues a copy to the host.

    The host cannot be watched, so the data lands only once it has waited for it.
    """

    def land() -> None:
        with torch.inference_mode():
            target.data.copy_(data[0])

    with lock:
        tick = queue.advance()[queue.id]
        data: list[Tensor] = []
        memory.access(queue, source, False, "a copy to the host")
        alias = memory.on_host(source)
        queue.submit(lambda: data.append(alias.clone()))
        order.when_seen(queue.id, tick, land)


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.is_meta or source.is_meta:
        torch.ops.aten.copy_.default._op_dk(_COMPOSITE, target, source, non_blocking)
        return target
    _check_shapes(target, source)
    if not target.numel():
        return target
    if not target.is_cpu and not source.is_cpu:
        _within([target], [source])
        return target
    host, there = (target, source) if target.is_cpu else (source, target)
    queue = streams.current_queue(there.device.index)
    pinned = memory.is_pinned(host)
    counts["pinned copies" if pinned else "pageable copies"] += 1
    if host is source:
        _upload(queue, target, source, non_blocking and pinned)
    else:
        _download(queue, target, source)
    if not non_blocking or (host is target and not pinned):
        Stream(queue=queue).synchronize()
    return target


def foreach_copy_(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    """Copies many tensors: in one kernel, as on a GPU, if all are on one device."""
    if len({tensor.device for tensor in (*targets, *sources)}) > 1:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)
        return
    for target, source in zip(targets, sources, strict=True):
        _check_shapes(target, source)
    _within(targets, sources)


def to_copy(tensor: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    """Implements `Tensor.to`.

    torch's own would ask for pinned memory, which a device written in Python cannot offer.
    """
    device = options.get("device") or tensor.device
    if non_blocking and device.type == "cpu" and tensor.device.type == gpus.KIND:
        options["pin_memory"] = False
        return copy_(memory.pin(torch.empty_like(tensor, **options)), tensor, True)
    composite = torch.ops.aten._to_copy.default
    result: Tensor = composite._op_dk(_COMPOSITE, tensor, non_blocking=non_blocking, **options)
    return result
