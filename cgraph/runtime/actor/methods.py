"""How the loop's thread calls an actor's methods."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cgraph import accelerators
from cgraph.compat import handles
from cgraph.process.gate import Gate


@dataclass(frozen=True)
class _TorchState:
    grad: bool
    inference: bool
    device: Any

    @staticmethod
    def of_this_thread() -> "_TorchState | None":
        if not (torch := sys.modules.get("torch")):
            return None
        device = accelerators.current.chosen_device()
        return _TorchState(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), device)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        if self.device is not None:
            accelerators.current.use(self.device)
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad):
            yield


class Methods:
    """Made inside a Ray call, so that it sees the thread state of the actor's ordinary calls."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance
        cls = handles.users_class(instance)
        self._class = vars(cls).get("__cgraph_class__", cls)
        self.gated = self._class is not cls and handles.runs_one_call_at_a_time()
        if self.gated:
            Gate.get().arm()
        self._event_loop = handles.event_loop()
        self._torch_state = _TorchState.of_this_thread()

    def thread_state(self) -> contextlib.AbstractContextManager[Any]:
        """Gives the current thread the actor's grad mode and GPU."""
        state = self._torch_state
        if state and self._event_loop:  # where an async actor's __init__ ran

            async def look() -> _TorchState | None:
                return _TorchState.of_this_thread()

            state = asyncio.run_coroutine_threadsafe(look(), self._event_loop).result()
        return state.applied() if state else contextlib.nullcontext()

    def find(self, name: str) -> Callable[..., Any]:
        """Looks on the class, as Ray does, and beneath Ray's wrappers and the gate's."""
        instance = self._instance
        owner = self._class if hasattr(self._class, name) else type(instance)
        member = inspect.getattr_static(owner, name)
        method: Callable[..., Any] = member.__get__(instance, type(instance))
        if not inspect.iscoroutinefunction(method):
            return method
        group = getattr(method, "__ray_concurrency_group__", None)
        event_loop = (group and handles.event_loop(group)) or self._event_loop
        assert event_loop, "Ray gives every actor with an async method an event loop"

        async def outcome(args: Any, kwargs: Any) -> tuple[Any, BaseException | None]:
            try:
                return await method(*args, **kwargs), None
            except BaseException as error:  # a task would swallow some, and stop the loop on others
                return None, error

        def on_event_loop(*args: Any, **kwargs: Any) -> Any:
            future = asyncio.run_coroutine_threadsafe(outcome(args, kwargs), event_loop)
            result, error = future.result()
            if error is not None:
                raise error
            return result

        return on_event_loop
