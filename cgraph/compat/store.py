"""Ray's cluster-wide key-value store, through which a group's ranks find rank 0."""

from typing import Any

from cgraph.compat.private import NEWEST_TESTED_RAY

_NAMESPACE = "cgraph"


def _call(name: str, *args: Any) -> Any:
    try:
        from ray.experimental import internal_kv

        function = getattr(internal_kv, f"_internal_kv_{name}")
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            "This release of Ray has no key-value store for init_collective_group. Call "
            f"create_collective_group from the driver instead, or install Ray {NEWEST_TESTED_RAY}."
        ) from error
    return function(*args, namespace=_NAMESPACE)


def put(key: str, value: bytes) -> None:
    _call("put", key, value)


def get(key: str) -> bytes | None:
    value: bytes | None = _call("get", key)
    return value


def delete(key: str) -> None:
    _call("del", key)
