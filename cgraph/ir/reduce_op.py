"""How a collective combines values."""

from enum import Enum
from typing import Any


class ReduceOp(Enum):
    """The operation with which a collective combines values.

    The values are NCCL's. A member equals Ray's member of the same name.
    """

    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    AVG = 4

    def __eq__(self, other: object) -> bool:
        return type(other).__name__ == "ReduceOp" and getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @staticmethod
    def of(op: Any) -> "ReduceOp":
        for member in ReduceOp:
            if member == op:
                return member
        raise ValueError(f"op must be a cgraph.collective.ReduceOp, such as SUM, not {op!r}.")
