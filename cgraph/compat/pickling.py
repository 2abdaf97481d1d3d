"""The private parts of Ray's cloudpickle that say how a class or function goes by value."""

import functools
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

MODULE = cloudpickle.CloudPickler.__module__
_private = sys.modules[MODULE]
_HEAP_TYPE = 1 << 9
# A model keeps the locals of its maker. Once unpickled, those are the scraps of `types.new_class`.
_PYDANTIC_LOCALS = "__pydantic_parent_namespace__"

REDUCERS = cloudpickle.CloudPickler.dispatch_table  # a ChainMap, which Ray and copyreg add to
MODULES_BY_VALUE: set[str] = _private._PICKLE_BY_VALUE_MODULES
goes_by_name = _private._should_pickle_by_reference
global_names = _private._extract_code_globals
tracking_id = _private._get_or_create_tracker_id  # the same in every process that has the class
tracked_class = _private._DYNAMIC_CLASS_TRACKER_BY_ID.get


def goes_by_value(cls: type) -> bool:
    """Some built-in classes have no name either, and cloudpickle has a way for each of those."""
    return bool(cls.__flags__ & _HEAP_TYPE) and not goes_by_name(cls)


def class_parts(cls: type) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What its empty form is made from, and the attributes that are then set."""
    _, arguments, (attributes, _), *_ = _private._dynamic_class_reduce(cls)
    if "exec_body" in (attributes.get(_PYDANTIC_LOCALS) or ()):
        del attributes[_PYDANTIC_LOCALS]
    return arguments, attributes


@functools.lru_cache(1024)
def _search(code: CodeType, modules: tuple[ModuleType, ...], imported: int) -> list[ModuleType]:
    return _private._find_imported_submodules(code, modules)  # type: ignore[no-any-return]


def _submodules(code: CodeType, used: Iterable[Any]) -> list[ModuleType]:
    """cloudpickle's search reads the name of every module, for each package that the code uses."""
    modules = tuple(each for each in used if isinstance(each, ModuleType))
    return _search(code, modules, len(sys.modules)).copy() if modules else []


function_state = FunctionType(
    _private._function_getstate.__code__,
    vars(_private) | {"_find_imported_submodules": _submodules},
)


def reduce_function(pickler: Any, function: FunctionType) -> tuple[Any, ...]:
    """As cloudpickle does, for one that goes by value."""
    arguments, state = pickler._function_getnewargs(function), function_state(function)
    return _private._make_function, arguments, state, None, None, _private._function_setstate
