"""The torch modules behind the user's own code, however it wraps them."""

import gc
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_a(thing: object, kind: type | tuple[type, ...]) -> bool:
    """isinstance would wake a lazy proxy."""
    return issubclass(type(thing), kind)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _globals(function: FunctionType) -> list[object]:
    """Those that it names, as `model` or as `project.nets.model`."""
    names = list(_names(function.__code__))
    found = [function.__globals__.get(name) for name in names]
    opened = set[int]()
    for each in found:  # it grows as we go
        if _is_a(each, ModuleType) and id(each) not in opened:
            opened.add(id(each))
            found += map(vars(each).get, names)
    is_library = function.__code__.co_filename.startswith(_LIBRARIES)  # would lead everywhere
    return [each for each in found if _is_a(each, nn.Module) or not is_library]


def _parts(thing: object) -> list[object]:
    if type(thing) is FunctionType:
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *_globals(thing)]
    if _is_a(thing, type):
        file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
        return [] if file.startswith(_LIBRARIES) else gc.get_referents(thing)
    return [] if _is_a(thing, (Tensor, ModuleType, FrameType)) else gc.get_referents(thing)


def modules_of(network: object) -> list[nn.Module]:
    """Every layer that it can reach, through attributes, containers, closures and globals."""
    reached: list[Any] = [network]
    seen = {id(network)}
    for thing in reached:  # it grows as we go
        for part in _parts(thing):
            if gc.is_tracked(part) and id(part) not in seen:  # the untracked hold no objects
                seen.add(id(part))
                reached.append(part)
    return [each for each in reached if _is_a(each, nn.Module)]
