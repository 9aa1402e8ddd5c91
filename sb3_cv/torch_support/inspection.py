"""The tests that guard every fast path: whether an object behaves exactly as its library class does."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_origin

from torch import nn

_LIBRARY_PACKAGES = ("stable_baselines3", "sb3_contrib", "torch", "typing_extensions", "warnings", "_py_warnings")
_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOK_NAMES = tuple(f"_global{name}" for name in _HOOK_NAMES)


@dataclass(frozen=True, slots=True)
class _ClassInspection:
    """The result of inspecting a class, which holds while ``namespaces`` still equals ``namespace_copies``."""

    namespaces: list[Any]
    namespace_copies: list[dict[str, Any]]
    method_names: frozenset[str]
    is_unpatched: bool


_inspections: dict[type, _ClassInspection] = {}


def is_unmodified_instance(instance: Any, *classes: type) -> bool:
    """Return whether an object has exactly one of the classes, no hook, and no method replaced on it or its class.

    :param instance: The object.
    :param classes: The accepted classes, from SB3 or torch. Subclasses are not accepted.
    """
    if type(instance) not in classes:
        return False
    inspection = _inspect_class(type(instance))
    attributes = vars(instance)
    if not inspection.is_unpatched or not inspection.method_names.isdisjoint(attributes):
        return False
    return not any(map(attributes.get, _HOOK_NAMES)) and not any(map(vars(nn.modules.module).get, _GLOBAL_HOOK_NAMES))


class ModuleWatcher:
    """Detects, cheaply enough for every step, that a module has a new hook, method, submodule or parameter object.

    :param root: The module, including its submodules.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.dictionaries: list[dict[Any, Any]] = [vars(module) for module in modules]
        self.dictionaries += [module._forward_hooks for module in modules]
        self.dictionaries += [module._forward_pre_hooks for module in modules]
        self.dictionaries += [vars(nn.modules.module)[name] for name in _GLOBAL_HOOK_NAMES]
        registries = [registry for module in modules for registry in (module._modules, module._parameters)]
        self.members = [(registry, key, member) for registry in registries for key, member in registry.items()]
        self.dictionaries += registries
        self.sizes = list(map(len, self.dictionaries))

    def has_changed(self) -> bool:
        """Return whether the structure differs from that at construction."""
        if self.sizes != list(map(len, self.dictionaries)):
            return True
        return False in [registry.get(key) is member for registry, key, member in self.members]


def _inspect_class(instance_class: type) -> _ClassInspection:
    inspection = _inspections.get(instance_class)
    if inspection is None or inspection.namespaces != inspection.namespace_copies:
        namespaces = [vars(base) for base in instance_class.__mro__[:-1]]
        members = [member for namespace in namespaces for member in namespace.values()]
        inspection = _ClassInspection(
            namespaces=namespaces,
            namespace_copies=[dict(namespace) for namespace in namespaces],
            method_names=frozenset(name for name, _ in inspect.getmembers(instance_class, callable)),
            is_unpatched=all(_is_library_function(layer) for member in members for layer in _unwrap_method(member)),
        )
        _inspections[instance_class] = inspection
    return inspection


def _unwrap_method(member: Any) -> Iterator[Any]:
    """Yield a class member and each function that it decorates. Yield nothing for a member that is not a method."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    while callable(member) and not isinstance(member, type) and get_origin(member) is None:
        yield member
        member = getattr(member, "__wrapped__", None) if inspect.isfunction(member) else None


def _is_library_function(function: Any) -> bool:
    """Test the globals, because ``functools.wraps`` copies ``__module__`` onto a user's replacement."""
    module_name = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES
