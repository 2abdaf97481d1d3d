"""What a user wraps a batch, or a value in one, in to say how it is cut."""

from collections.abc import Iterable
from typing import Any


class Shared:
    """A value in a batch that goes whole to every microbatch."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Microbatches:
    """Inputs or targets that are cut already: one item for each microbatch of each replica."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = list(items)
