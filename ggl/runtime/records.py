"""Dataclasses built from values that we didn't make: flags, keywords and the JSON in our files.

A field's annotation is all that is checked, so each type and range is written once.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from ggl.runtime.errors import UserError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    above: bool = False  # `low` itself is left out

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.above and value == self.low)

    def __str__(self) -> str:
        end = f"to {self.high:,}" if self.high < math.inf else "up"
        return f"above {self.low}" if self.above else f"from {self.low} {end}"


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, above=True)]
Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]

_ACCEPTED: dict[Any, Any] = {int: Integral, float: Real, str: (str, Path), Path: (str, Path)}


def converted(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`, or an error that calls it `name`."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if NoneType in inner:
        return None if value is None else converted(value, inner[0], name)
    if origin is Annotated:
        value = converted(value, inner[0], name)
        if isinstance(inner[1], Range) and value not in inner[1]:
            raise UserError(f"{name} {value} is impossible; give a number {inner[1]}")
        return value
    if origin is tuple:
        values = [value] if isinstance(value, str) or not hasattr(value, "__iter__") else value
        return tuple(converted(each, inner[0], name) for each in values)
    if origin is Literal:
        if value not in inner:
            raise UserError(f"{name} can't be {value!r}; choose from {', '.join(inner)}")
        return value
    if isinstance(kind, type) and is_dataclass(kind):
        return record(kind, value, name)
    if not isinstance(value, _ACCEPTED.get(kind, origin or kind)) or (
        kind is float and not math.isfinite(value)
    ):
        raise UserError(f"{name} {str(value)[:40]} is impossible; it must be a {kind.__name__}")
    return kind(value)


def check_keys(values: Any, expected: Mapping[str, object], name: object) -> None:
    found = values.keys() if isinstance(values, dict) else set()
    if odd := sorted(found ^ expected.keys()):
        fault = "has an unknown key" if odd[0] in found else "lacks the key"
        raise UserError(f"{name} {fault} '{odd[0]}'; restore the file as ggl wrote it")


def record[T](kind: type[T], values: Any, name: object) -> T:
    """A dataclass from JSON, which must have its fields and no others."""
    types = {field.name: field.type for field in fields(kind)}  # type: ignore[arg-type]
    check_keys(values, types, name)
    return kind(**{key: converted(values[key], types[key], f"{name}: {key}") for key in types})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flattened(config: Any) -> dict[str, Any]:
    """The settings of a config and of its option groups, by name."""
    settings: dict[str, Any] = {}
    for field in fields(config):
        value = getattr(config, field.name)
        settings |= flattened(value) if is_dataclass(value) else {field.name: value}
    return settings


def updated[T](config: T, settings: Mapping[str, Any]) -> T:
    """A config with these settings, each checked and put in the option group that has its name."""
    if unknown := sorted(settings.keys() - flattened(config).keys()):
        raise UserError(f"there is no setting {unknown[0]}; see the command's --help")
    changes = {}
    for field in fields(config):  # type: ignore[arg-type]
        if is_dataclass(group := getattr(config, field.name)):
            own = settings.keys() & flattened(group).keys()
            changes[field.name] = updated(group, {name: settings[name] for name in own})
        elif field.name in settings:
            changes[field.name] = converted(settings[field.name], field.type, flag(field.name))
    return replace(config, **changes)  # type: ignore[type-var]


def refuse_unused(config: Any, defaults: Any, reasons: Mapping[str, str]) -> None:
    """Refuse a setting that asks for something where it would do nothing.

    `reasons` says why, under one name or several with spaces between. A number may be set to 0.
    """
    given, usual = flattened(config), flattened(defaults)
    for names, reason in reasons.items():
        for name in names.split():
            is_off = given.get(name) is False
            if (given.get(name) or is_off) and given[name] != usual[name]:
                spelt = flag(f"no_{name}" if is_off else name)
                raise UserError(f"{spelt} would have no effect: {reason}; drop it")
