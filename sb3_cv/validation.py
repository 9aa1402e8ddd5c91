"""Constraints on arguments, each with the description that its error message uses."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Constraint:
    """The allowed values of an argument. ``first | second`` allows the values of either.

    :param description: Completes the error message "name=value is not allowed: use ...".
    :param is_satisfied: The predicate.
    :param is_integer: Whether a float such as ``1e6`` is converted to ``int``.
    """

    description: str
    is_satisfied: Callable[[Any], bool]
    is_integer: bool = False

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.description}, or {other.description}",
            lambda value: self.is_satisfied(value) or other.is_satisfied(value),
            self.is_integer,
        )


def make_choice_constraint(*choices: Any) -> Constraint:
    """Return the constraint that allows a fixed set of values.

    :param choices: The allowed values. Types must match too, so ``1`` does not pass for ``True``.
    """
    return Constraint(
        ", ".join(map(repr, choices)),
        lambda value: any(type(value) is type(choice) and value == choice for choice in choices),
    )


def make_integer_constraint(minimum: int) -> Constraint:
    """Return the constraint that allows integers, also in float notation.

    :param minimum: The smallest allowed value.
    """
    return Constraint(
        f"an integer of at least {minimum}",
        lambda value: _is_finite_number(value) and value >= minimum and value % 1 == 0,
        is_integer=True,
    )


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_width_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(width, Integral) and int(width) > 1 for width in value)


def _is_plain_value(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain_value, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_plain_value, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_size_mapping(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(key, str) and type(size) is int and size > 0 for key, size in value.items()
    )


NUMBER = Constraint("a number", _is_finite_number)
FRACTION = Constraint("a number from 0 to 1", lambda value: _is_finite_number(value) and 0 <= value <= 1)
POSITIVE = Constraint("a number above 0", lambda value: _is_finite_number(value) and value > 0)
NON_NEGATIVE = Constraint("a number of at least 0", lambda value: _is_finite_number(value) and value >= 0)
SCHEDULE = NON_NEGATIVE | Constraint("a function of the remaining progress", callable)
LAYER_WIDTHS = Constraint("a list of layer widths", _is_width_list)
CLASS_OR_PATH = Constraint(
    "a class or its path as 'module:Name'",
    lambda value: isinstance(value, type) or (isinstance(value, str) and ":" in value),
)
PLAIN_KWARGS = Constraint(
    "a dictionary of numbers, strings and lists", lambda value: type(value) is dict and _is_plain_value(value)
)
SIZES_BY_KEY = Constraint("a dictionary from keys of info to their numbers of values", _is_size_mapping)
BOOLEAN = make_choice_constraint(True, False)
NONE = make_choice_constraint(None)


def validate_arguments(arguments: Mapping[str, Any], constraints: Mapping[str, Constraint]) -> dict[str, Any]:
    """Return a copy of ``arguments`` in which numpy or torch scalars and integral floats are plain Python values.

    :param arguments: Values by name. Those without a constraint are copied unchanged.
    :param constraints: Constraints by name. Those without an argument are ignored.
    :raises ValueError: If a value violates its constraint.
    """
    validated = dict(arguments)
    for name, constraint in constraints.items():
        if name not in arguments:
            continue
        value = arguments[name]
        if getattr(value, "shape", None) == ():
            value = value.item()
        if not constraint.is_satisfied(value):
            raise ValueError(f"{name}={value!r} is not allowed: use {constraint.description}")
        if constraint.is_integer and isinstance(value, float):
            value = int(value)
        validated[name] = value
    return validated
