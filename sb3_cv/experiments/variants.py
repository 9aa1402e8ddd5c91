"""An algorithm with its settings."""

import inspect
import pkgutil
from dataclasses import dataclass, field, replace
from typing import Any

from sb3_cv.config import is_stabilized
from sb3_cv.environments import Task
from sb3_cv.validation import BOOLEAN, Constraint, make_integer_constraint, validate_arguments
lazy from sb3_cv.zoo.manager import read_entry

ALGORITHMS = {
    "vanilla_pg": "sb3_cv:VanillaPG",
    "qprop": "sb3_cv:QPropPG",
    "stein_ppo": "sb3_cv:SteinPPO",
    "stein_trpo": "sb3_cv:SteinTRPO",
    "maskable_stein_ppo": "sb3_cv:MaskableSteinPPO",
    "recurrent_stein_ppo": "sb3_cv:RecurrentSteinPPO",
    "trpo": "sb3_contrib:TRPO",
    "maskable_ppo": "sb3_contrib:MaskablePPO",
    "ppo_lstm": "sb3_contrib:RecurrentPPO",
    **{name: f"stable_baselines3:{name.upper()}" for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")},
}
# Each control has the settings and stabilizers of its algorithm, and no critic.
CONTROLS = {f"{name}_no_critic": name for name in ALGORITHMS if "stein" in name}

_MODULE_ALIASES = {"nn": "torch.nn", "th": "torch"}
_DICTIONARY = Constraint("a dictionary", lambda value: isinstance(value, dict))
_CONSTRAINTS = {
    "algorithm": Constraint("the name of an algorithm", lambda value: isinstance(value, str)),
    "kwargs": _DICTIONARY,
    "normalize": BOOLEAN | _DICTIONARY,
    "n_envs": make_integer_constraint(1),
}


@dataclass(frozen=True)
class Variant:
    """An algorithm with its settings.

    :param algorithm: A name in ``ALGORITHMS`` or ``CONTROLS``, or ``"module:Class"`` for a class with SB3's interface.
    :param kwargs: Arguments of the class. ``policy`` defaults to the stock policy for the observations.
    :param normalize: Whether to train under ``VecNormalize``, or a dictionary of its arguments.
    :param n_envs: The number of environments.
    :param zoo: Take the settings, the wrappers and the number of environments from a Zoo config: the algorithm's own
        (``True``), the file at this path, or this entry. ``kwargs`` override it.
    """

    algorithm: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    normalize: bool | dict[str, Any] = True
    n_envs: int = 1
    zoo: bool | str | dict[str, Any] = False

    def __post_init__(self) -> None:
        vars(self).update(validate_arguments(vars(self), _CONSTRAINTS))
        if self.zoo and (self.n_envs != 1 or self.normalize is not True):
            raise ValueError("A Zoo config sets normalize and n_envs itself: change them there")

    def resolve_for_task(self, task: Task) -> Variant:
        """Return the variant with a control's name and a Zoo config's path replaced by the settings they stand for.

        :param task: The task, which selects the entry of the Zoo config.
        """
        algorithm = CONTROLS.get(self.algorithm, self.algorithm)
        zoo = self.zoo
        if zoo and not isinstance(task, str):
            raise ValueError("a Zoo config needs a Gymnasium id")
        if zoo and not isinstance(zoo, dict):
            zoo = read_entry(algorithm, str(task), None if zoo is True else str(zoo))
        kwargs = self.kwargs
        if self.algorithm in CONTROLS:
            entry = zoo if isinstance(zoo, dict) else {}
            stabilize = (entry | kwargs).get("stabilize", "auto") is not False
            kwargs = kwargs | {"control_variate": None, "stabilize": stabilize}
        variant = replace(self, algorithm=algorithm, kwargs=kwargs, zoo=zoo)
        # SB3 validates no types: "0.9" would fail during training, and "false" would count as True.
        for name, parameter in inspect.signature(variant.model_class).parameters.items():
            value = kwargs.get(name)
            if isinstance(parameter.default, int | float) and isinstance(value, str) and value != "auto":
                raise ValueError(f"{name}={value!r} is a string: use a value such as {parameter.default}, unquoted")
        for name in ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs"):
            if isinstance(kwargs.get(name), str):
                raise ValueError(f"{name}={kwargs[name]!r} is a string: write it as a mapping, {{name: value}}")
        return variant

    @property
    def model_class(self) -> Any:
        """The class that ``algorithm`` names."""
        if self.algorithm not in ALGORITHMS and ":" not in self.algorithm:
            names = ", ".join([*ALGORITHMS, *CONTROLS])
            raise ValueError(f"Unknown algorithm {self.algorithm!r}: use {names} or 'module:Class'")
        return pkgutil.resolve_name(ALGORITHMS.get(self.algorithm, self.algorithm))


def resolve_class_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return ``kwargs`` with classes in place of their ``module.Name`` paths, which is how YAML can name them.

    :param kwargs: At any depth, ``activation_fn`` and the keys that end in ``_class`` take a path. As in the Zoo's
        configs, ``nn`` stands for ``torch.nn`` and ``th`` for ``torch``.
    """
    resolved_kwargs = dict(kwargs)
    for name, value in kwargs.items():
        if type(value) is dict:
            resolved_kwargs[name] = resolve_class_arguments(value)
        elif isinstance(value, str) and (name == "activation_fn" or str(name).endswith("_class")):
            package, separator, remainder = value.partition(".")
            try:
                resolved_kwargs[name] = pkgutil.resolve_name(
                    _MODULE_ALIASES.get(package, package) + separator + remainder
                )
            except (ImportError, AttributeError, ValueError) as error:
                raise ValueError(
                    f"{name}={value!r} is not the path of a class, such as torch.nn.ReLU: {error}"
                ) from error
    return resolved_kwargs


def is_control_of(control_settings: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Return whether two runs differ in nothing but the critic.

    :param control_settings: The stored settings of the run that should have no critic.
    :param settings: The stored settings of the run that should have one.
    """

    def split_settings(run_settings: dict[str, Any]) -> tuple[bool, list[Any]]:
        arguments = (run_settings["zoo"] or {}) | run_settings["kwargs"]
        arguments["stabilize"] = is_stabilized(arguments)
        has_critic = arguments.pop("control_variate", "default") is not None
        return has_critic, [arguments, *(run_settings[key] for key in ("algorithm", "normalize", "n_envs"))]

    control_has_critic, control_rest = split_settings(control_settings)
    has_critic, rest = split_settings(settings)
    return has_critic and not control_has_critic and rest == control_rest
