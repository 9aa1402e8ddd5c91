"""The options: each one's name, type, default and constraint, and their resolution for one iteration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypedDict, cast, get_args, get_type_hints

from gymnasium import spaces
from torch import nn
from typing_extensions import ReadOnly

from sb3_cv.validation import (
    BOOLEAN,
    CLASS_OR_PATH,
    FRACTION,
    LAYER_WIDTHS,
    NON_NEGATIVE,
    NONE,
    PLAIN_KWARGS,
    SCHEDULE,
    SIZES_BY_KEY,
    Constraint,
    make_choice_constraint,
    make_integer_constraint,
    validate_arguments,
)

Auto = Literal["auto"]
Form = Literal["mlp", "quadratic", "linear"]
Objective = Literal["td", "fitq", "minvar"]
Eta = Literal["fixed", "optimal", "adaptive", "conservative", "aggressive"]
FitOrder = Literal["before", "after"]
Features = Literal["own", "policy"]
Schedule = Callable[[float], float]

AUTO = make_choice_constraint("auto")
# A linear φ leaves Q's curvature in the residual of every later step, so it does best with a shorter trace.
DEFAULT_TRACE_LAMBDA = {"mlp": 0.9, "quadratic": 0.9, "linear": 0.7, None: 0.9}
# The expectation over discrete actions is exact, and φ is small beside the noise that a long trace accumulates.
DISCRETE_TRACE_LAMBDA = 0.5
# Rates of decay relative to the policy's learning rate.
CRITIC_DECAY_RATE = 4.0
STD_FLOOR_DECAY_RATE = 1 / 8


class DecayingDefault(float):
    """A default value that decays with ``decay_steps``. The same number from a user stays constant."""


@dataclass(frozen=True)
class Option:
    """The default and the constraint of one entry of ``Options``."""

    default: Any
    constraint: Constraint


def _make_literal_constraint(literal: Any) -> Constraint:
    return make_choice_constraint(*get_args(literal))


class Options(TypedDict, total=False):
    """The keyword-only arguments of the classes that have a critic. Each is an attribute of the model.

    docs/options.md describes them. Those that ``Config`` narrows are ``ReadOnly``, as the type checker requires.
    """

    control_variate: Annotated[Form | None, Option("mlp", _make_literal_constraint(Form) | NONE)]
    critic_objective: Annotated[Objective, Option("td", _make_literal_constraint(Objective))]
    trace_lambda: ReadOnly[Annotated[float | Auto | None, Option("auto", FRACTION | AUTO | NONE)]]
    eta: Annotated[Eta | None, Option(None, _make_literal_constraint(Eta) | NONE)]
    fit_critic: Annotated[FitOrder, Option("before", _make_literal_constraint(FitOrder))]
    critic_weight: Annotated[float | Auto, Option("auto", FRACTION | AUTO)]

    critic_arch: Annotated[Sequence[int], Option((128, 128), LAYER_WIDTHS)]
    critic_class: Annotated[type[nn.Module] | str | None, Option(None, CLASS_OR_PATH | NONE)]
    critic_kwargs: Annotated[dict[str, Any] | None, Option(None, PLAIN_KWARGS | NONE)]
    privileged_info: Annotated[dict[str, int] | None, Option(None, SIZES_BY_KEY | NONE)]
    critic_features: Annotated[Features | Auto, Option("auto", _make_literal_constraint(Features) | AUTO)]
    critic_learning_rate: ReadOnly[Annotated[float | Schedule, Option(DecayingDefault(3e-3), SCHEDULE)]]
    critic_batch_size: ReadOnly[Annotated[int | Auto, Option("auto", make_integer_constraint(2) | AUTO)]]
    critic_updates_per_step: ReadOnly[Annotated[float | Auto, Option("auto", NON_NEGATIVE | AUTO)]]
    critic_lambda: Annotated[float, Option(0.9, FRACTION)]
    replay_size: Annotated[int | Auto, Option("auto", make_integer_constraint(2) | AUTO)]
    replay_bytes: Annotated[int, Option(10**9, make_integer_constraint(1))]
    use_cuda_graphs: Annotated[bool, Option(False, BOOLEAN)]

    stabilize: ReadOnly[Annotated[bool | Auto, Option("auto", BOOLEAN | AUTO)]]
    std_floor: Annotated[float, Option(0.3, FRACTION)]
    bound_penalty: Annotated[float, Option(0.1, NON_NEGATIVE)]
    log_barrier: Annotated[float, Option(0.03, NON_NEGATIVE)]
    scale_steps: Annotated[int | None, Option(10_000, make_integer_constraint(1) | NONE)]
    decay_steps: Annotated[int | None, Option(200_000, make_integer_constraint(1) | NONE)]


class Config(Options, total=False):
    """The options for one iteration, immutable, with schedules and ``"auto"`` resolved.

    ``critic_weight`` stays ``"auto"`` where it is measured. ``std_floor`` and ``log_barrier`` include their decay.
    """

    trace_lambda: float | None
    critic_learning_rate: float
    critic_batch_size: int
    critic_updates_per_step: float
    stabilize: bool
    gae_lambda: float


def _get_option(annotation: Any) -> Option:
    while not hasattr(annotation, "__metadata__"):
        (annotation,) = annotation.__args__
    return annotation.__metadata__[0]


_OPTIONS = {name: _get_option(hint) for name, hint in get_type_hints(Options, include_extras=True).items()}
OPTION_DEFAULTS = MappingProxyType({name: option.default for name, option in _OPTIONS.items()})
OPTION_CONSTRAINTS = MappingProxyType({name: option.constraint for name, option in _OPTIONS.items()})


def validate_option_names(options: Mapping[str, Any], owner_name: str) -> None:
    """Raise ``TypeError`` for an unknown option, with the closest known name.

    :param options: The user's keyword arguments.
    :param owner_name: The class that received them, for the message.
    """
    for name in options:
        if name not in OPTION_DEFAULTS:
            hint = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name, OPTION_DEFAULTS, 1))
            raise TypeError(f"{owner_name} got an unexpected keyword argument {name!r}{hint}")


def validate_options(values: Mapping[str, Any], action_space: spaces.Space) -> Options:
    """Return the options as plain values, or raise ``ValueError`` for an invalid value or combination.

    :param values: A value for every option.
    :param action_space: The policy's action space, on which some estimators depend.
    """
    options = cast(Options, validate_arguments(values, OPTION_CONSTRAINTS))
    form = options["control_variate"]
    objective = options["critic_objective"]
    eta = options["eta"]
    has_explicit_trace = options["trace_lambda"] not in ("auto", None)
    if form is None:
        if eta is not None:
            raise ValueError(f"eta={eta!r} is the coefficient of a control variate, and control_variate is None")
        return options
    if options["critic_class"] is not None and form == "quadratic":
        raise ValueError("critic_class and control_variate='quadratic' both define Q: use one of them")
    if options["critic_kwargs"] and options["critic_class"] is None:
        raise ValueError("critic_kwargs are the arguments of critic_class, which is None")
    if has_explicit_trace and objective != "td":
        raise ValueError(f"critic_objective={objective!r} fits no Q, which a trace requires: use trace_lambda=None")
    if eta is not None and form != "linear":
        raise ValueError(f"eta={eta!r} needs control_variate='linear'")
    if eta is not None and has_explicit_trace:
        raise ValueError(f"eta={eta!r} belongs to the one-step estimator: use trace_lambda=None")
    if not isinstance(action_space, spaces.Box):
        for name, value in {"control_variate": form, "critic_objective": objective, "eta": eta}.items():
            if value in ("quadratic", "minvar", "optimal"):
                raise ValueError(f"{name}={value!r} needs Box actions, not {action_space}")
    return options


def resolve_config(
    options: Options,
    *,
    gae_lambda: float,
    action_space: spaces.Space,
    critic_budget: tuple[float, int],
    progress_remaining: float = 1.0,
    trained_steps: int = 0,
) -> Config:
    """Return the values that the options have in one iteration.

    :param options: The result of ``validate_options``.
    :param gae_lambda: The model's λ for GAE.
    :param action_space: The policy's action space.
    :param critic_budget: The values of ``critic_updates_per_step`` and ``critic_batch_size``.
    :param progress_remaining: The argument of schedules, from 1 to 0.
    :param trained_steps: The number of steps that the model has trained on.
    """
    config: dict[str, Any] = {**options, "gae_lambda": gae_lambda, "stabilize": is_stabilized(options)}
    if options["trace_lambda"] == "auto":
        config["trace_lambda"] = None
        if options["eta"] is None and options["critic_objective"] == "td":
            is_box = isinstance(action_space, spaces.Box)
            trace_lambda = DEFAULT_TRACE_LAMBDA[options["control_variate"]] if is_box else DISCRETE_TRACE_LAMBDA
            config["trace_lambda"] = min(trace_lambda, gae_lambda)
    if options["critic_weight"] == "auto" and config["trace_lambda"] is None:
        config["critic_weight"] = 1.0
    config["critic_updates_per_step"], config["critic_batch_size"] = critic_budget
    if not config["stabilize"]:
        config["scale_steps"] = None
    critic_decay = compute_decay_factor(options, trained_steps, CRITIC_DECAY_RATE)
    config["critic_learning_rate"] = resolve_schedule(options["critic_learning_rate"], progress_remaining, critic_decay)
    config["std_floor"] *= compute_decay_factor(options, trained_steps, STD_FLOOR_DECAY_RATE, minimum=0.0)
    config["log_barrier"] *= compute_decay_factor(options, trained_steps, minimum=0.0)
    return cast(Config, MappingProxyType(config))


def compute_decay_factor(options: Options, trained_steps: int, decay_rate: float = 1.0, minimum: float = 0.1) -> float:
    """Return 1 / (1 + ``decay_rate`` · ``trained_steps`` / ``decay_steps``), or 1 if the decay is disabled.

    :param options: The model's options.
    :param trained_steps: The number of steps that the model has trained on.
    :param decay_rate: The rate relative to that of the policy's learning rate.
    :param minimum: The lower bound of the result.
    """
    decay_steps = options["decay_steps"]
    if decay_steps is None or not is_stabilized(options):
        return 1.0
    return max(1 / (1 + decay_rate * trained_steps / decay_steps), minimum)


def resolve_schedule(schedule: float | Schedule, progress_remaining: float, decay_factor: float) -> float:
    """Return the current value of a constant, a decaying default or a schedule.

    :param schedule: The setting. A negative value of a schedule, after ``total_timesteps``, becomes 0.
    :param progress_remaining: The argument of a schedule.
    :param decay_factor: The factor of a ``DecayingDefault``.
    """
    if isinstance(schedule, DecayingDefault):
        return schedule * decay_factor
    if callable(schedule):
        return max(schedule(progress_remaining), 0.0)
    return schedule


def is_stabilized(options: Mapping[str, Any]) -> bool:
    """Return the value of ``stabilize`` with ``"auto"`` resolved.

    :param options: Arguments of a class. Missing options have their defaults.
    """
    values = {**OPTION_DEFAULTS, **options}
    if values["stabilize"] == "auto":
        return values["control_variate"] is not None
    return values["stabilize"]
