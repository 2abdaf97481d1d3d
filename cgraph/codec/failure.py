"""An exception that travels down a graph in place of a value."""

import contextlib
import os
import pickle
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from cgraph.channels import Buffer
from cgraph.codec.frames import Frame
from cgraph.codec.layout import FAILURE
from cgraph.errors import RayTaskError, task_error
from cgraph.process import cluster

_UNSEEN = 0x08
_UNSENT = 0x10
_FATAL = 0x20
_RUNTIME = os.path.join(os.path.dirname(os.path.dirname(__file__)), "runtime")


def _survives(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


def _assemble(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


@dataclass
class _Salvaged:
    """Keeps the class of an exception with its own __init__, or with parts that won't pickle."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        args = tuple(arg if _survives(arg) else repr(arg) for arg in self.error.args)
        state = {name: item for name, item in vars(self.error).items() if _survives(item)}
        return _assemble, (type(self.error), args, state)


def _pickle_cause(error: BaseException) -> bytes:
    while isinstance(error, RayTaskError):  # from a ray.get inside the method
        error = error.cause
    with contextlib.suppress(Exception):
        pickled: bytes = cloudpickle.dumps(error)
        if pickle.loads(pickled).args == error.args:
            return pickled
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(_Salvaged(error)))
    return b""


@dataclass(frozen=True, slots=True)
class Failure:
    payload: bytes  # left pickled until the driver raises it
    unseen: bool = False  # it arose where no output would show it
    fatal: bool = False  # it breaks a promise about an edge, which ends the graph

    @staticmethod
    def capture(
        error: BaseException, where: str, unseen: bool = False, fatal: bool = False
    ) -> "Failure":
        frame = error.__traceback__
        while frame and frame.tb_next and frame.tb_frame.f_code.co_filename.startswith(_RUNTIME):
            frame = frame.tb_next
        text = "".join(traceback.format_exception(type(error), error, frame))
        fields = (where, text, os.getpid(), cluster.address(), _pickle_cause(error))
        return Failure(pickle.dumps(fields), unseen, fatal)

    @staticmethod
    def received(message: Buffer, unseen: bool = False) -> "Failure":
        """`unseen` says that the missing value leads from this reader to no output."""
        kind = message.kind
        unseen = bool(kind & _UNSEEN or (unseen and kind & _UNSENT))
        return Failure(bytes(message), unseen, bool(kind & _FATAL))

    def frame(self, unsent: bool = False) -> Frame:
        """`unsent` says that the value exists, and only its readers go without."""
        kind = FAILURE | _UNSEEN * self.unseen | _UNSENT * unsent | _FATAL * self.fatal
        return Frame(kind, [self.payload], len(self.payload))

    def summary(self) -> str:
        where, text, *_ = pickle.loads(self.payload)
        return f"{where} failed. {text.strip()}"

    def exception(self, as_cause: bool = True) -> BaseException:
        """A new RayTaskError, which is also an instance of the original exception's class."""
        where, text, pid, address, pickled = pickle.loads(self.payload)
        try:
            cause = pickle.loads(pickled)
        except Exception:
            cause = RuntimeError(text.strip().rpartition("\n")[2])
        error = task_error(where, text, cause, pid, address)
        # As a SystemExit or KeyboardInterrupt, it would end the driver too.
        raised: BaseException = (
            error.as_instanceof_cause() if as_cause and isinstance(cause, Exception) else error
        )
        return raised


def first_failure(values: Iterable[Any]) -> Failure | None:
    """One that no output would show goes first, as it must reach a report."""
    failures = [value for value in values if type(value) is Failure]
    return max(failures, key=lambda failure: failure.unseen) if failures else None
