"""How the loop's thread calls an actor's methods."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from cgraph import gate
from cgraph.compat import handles


class Methods:
    """Made inside a Ray call, so that it sees the thread state of the actor's ordinary calls."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance
        cls = handles.users_class(instance)
        self._class = vars(cls).get("__cgraph_class__", cls)
        self.gated = self._class is not cls and handles.runs_one_call_at_a_time()
        if self.gated:
            gate.arm()
        self._event_loop = None
        with contextlib.suppress(RuntimeError):
            self._event_loop = asyncio.get_running_loop()
        self._torch = torch = sys.modules.get("torch")
        if torch:
            self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def thread_state(self) -> contextlib.ExitStack:
        """Gives the current thread the actor's grad mode and CUDA device."""
        stack = contextlib.ExitStack()
        if torch := self._torch:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            torch.set_grad_enabled(self._grad)
            if self._device is not None:
                torch.cuda.set_device(self._device)
        return stack

    def find(self, name: str) -> Callable[..., Any]:
        """Looks on the class, as Ray does, and beneath Ray's wrappers and the gate's."""
        instance, event_loop = self._instance, self._event_loop
        owner = self._class if hasattr(self._class, name) else type(instance)
        member = inspect.getattr_static(owner, name)
        method: Callable[..., Any] = member.__get__(instance, type(instance))
        if not inspect.iscoroutinefunction(method):
            return method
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
