"""A user's script. The tests run its text as `__main__`, so its classes are pickled by value."""

import abc
import collections
import copyreg
import dataclasses
import enum
import functools
import math
import threading
import typing

import numpy as np
import pydantic

SCALE = 2
TABLE = {"offset": 1, "nested": [1]}
WEIGHTS = np.ones(3)
CALLS = 0
SHARED = [1]
LOCK = threading.Lock()


def helper(x, bias=0):
    return x * SCALE + bias


def counting():
    global CALLS
    CALLS += 1
    return CALLS


def closure_over(hidden):
    def change(new):
        nonlocal hidden
        hidden = new

    return (lambda self=None: hidden), change


peek, poke = closure_over(1)


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, 3)

    def probe(self):
        return self.name, SCALE


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Base:
    level = 0

    def probe(self):
        return self.level, helper(1), TABLE["offset"], TABLE["nested"], math.floor(WEIGHTS.sum())


@dataclasses.dataclass
class Request(Base):
    a: typing.Any
    b: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: typing.Any
    b: typing.Any = Colour.RED


class Plain(Base):
    registry: typing.ClassVar = SHARED
    hidden = peek

    def __init__(self, a, b):
        self.a, self.b = a, b

    @property
    def doubled(self):
        return 2 * SCALE

    def probe(self):
        return super().probe(), self.hidden(), self.doubled, self.registry, self.a is self.registry


class Slotted:
    __slots__ = ("_private", "a", "b", "unset")

    def __init__(self, a, b):
        self.a, self.b, self._private = a, b, 7

    def probe(self):
        return self._private, hasattr(self, "unset")


class Mixed(Slotted):
    def __init__(self, a, b):
        super().__init__(a, 0)
        self.extra = b


class Forgetful:
    """Its reader changes the class, which the next message changes back."""

    seen: typing.ClassVar = []

    def __init__(self, a, b):
        self.a = a

    def probe(self):
        self.seen.append(1)
        return len(self.seen), counting()


Pair = collections.namedtuple("Pair", "a b")


class Typed(typing.NamedTuple):
    a: int
    b: typing.Any = None

    def probe(self):
        return SCALE


class Tagged(Pair):
    def __init__(self, a, b):
        self.tag = [a]


class Reduced:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __reduce__(self):
        return Reduced, (self.b, SCALE)


class Stateful:
    def __init__(self, a, b):
        self.a, self.lock = a, threading.Lock()

    def __getstate__(self):
        return {"a": self.a}

    def __setstate__(self, state):
        self.a, self.restored = state["a"], SCALE


class Shape(abc.ABC):
    @abc.abstractmethod
    def probe(self): ...


class Square(Shape, typing.Generic[typing.AnyStr]):
    def __init__(self, a, b):
        self.a = a

    def probe(self):
        return isinstance(self, Shape), functools.partial(helper, 3)()


class Bag(dict):
    def __init__(self, a=None, b=None):
        self["a"], self.b = a, b


class Model(pydantic.BaseModel):
    a: typing.Any
    b: typing.Any = 3

    def probe(self):
        return SCALE, sorted(self.model_fields_set), type(self)(a="4").a


def model(a, b):
    return Model(a=a, b=b)


def twice(a, b):
    return [a, b, a]


def looped(a, b):
    made = Plain(a, [b])
    made.b.append(made)
    return made


def register_reducer():
    copyreg.pickle(Request, lambda request: (Pair, (request.a, "by copyreg")))
