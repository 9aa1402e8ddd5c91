"""The ``sb3-cv`` command. Imports are lazy, so a missing extra stops only the subcommands that need it."""

import argparse
import ast
import importlib
import json
import os
import re
import sys
import traceback
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

lazy from matplotlib.figure import Figure
lazy from rl_zoo3.utils import StoreDict
lazy from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
lazy from stable_baselines3 import A2C, PPO
lazy from stable_baselines3.common.vec_env import VecNormalize

import sb3_cv
lazy from sb3_cv.diagnostics import measure_variance
lazy from sb3_cv.environments import make_task_env, resolve_env_id
lazy from sb3_cv.experiments import Variant, compare, read_run
lazy from sb3_cv.experiments.runner import DEFAULT_VARIANTS
lazy from sb3_cv.serialization.model_file import read_model_file
lazy from sb3_cv.yaml_loader import parse_yaml, read_yaml
lazy from sb3_cv.zoo import register
lazy from sb3_cv.zoo.saved_runs import open_run

_EXTRAS_BY_MODULE = {
    **dict.fromkeys(("rl_zoo3", "optuna", "yaml"), "zoo"),
    **dict.fromkeys(("dask", "distributed"), "dask"),
    **dict.fromkeys(("joblib", "matplotlib", "ruamel", "scipy", "tqdm"), "analysis"),
}
_ZOO_SCRIPTS = ("train", "enjoy")
_MEASUREMENT_ARGUMENTS = ("n_rollouts", "rollout_steps", "fit_steps", "fit_updates", "reference_rollouts", "seed")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status. An error outside training is reported in one line, with status 2.

    :param arguments: The command line without the program's name. The default is that of the process.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Users' modules are importable from the working directory. Appending it cannot shadow an installed package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with patch.object(argparse.ArgumentParser, "error", _raise_parser_error):  # also in the Zoo's parsers
            if arguments and arguments[0] in _ZOO_SCRIPTS:
                return _run_zoo_script(arguments[0], arguments[1:])
            options = _build_parser().parse_args(arguments)
            return options.run_command(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if any(frame.name == "learn" for frame in traceback.extract_tb(error.__traceback__)):
            raise
        print("sb3-cv:", *_describe_error(error).split(), file=sys.stderr)
        return 2


def _describe_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS_BY_MODULE.get(str(error.name).partition(".")[0])):
        return f"this needs {error.name}: install sb3_cv with its [{extra}] extra"
    if isinstance(error, ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _raise_parser_error(_: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)


def _parse_integer(text: str) -> int:
    """Also accepts ``1e6`` and ``200_000``."""
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer")


def _parse_keyword_argument(text: str) -> tuple[str, Any]:
    """Parse ``name:value``, where the value is a Python literal as in the Zoo, or else YAML."""
    name, separator, value = text.partition(":")
    if not separator or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form name:value")
    try:
        if not value.lstrip("-")[:1].isdigit():  # Python would read 0,5 as a tuple
            return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        pass
    if not value or "#" in value:  # YAML would read null, or drop a comment
        return name, value
    try:
        return name, parse_yaml(value, text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


class _StoreZooArguments(argparse.Action):
    """Parses ``name:value`` pairs as the Zoo does, except that a single word means the same as for ``compare``."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        arguments = dict(getattr(namespace, self.dest) or {})  # the Zoo's action discards those of a repeated flag
        for text in values:
            name, separator, value = text.partition(":")
            if separator and re.fullmatch(r"[A-Za-z_][\w-]*", value):
                arguments[name] = parse_yaml(value, text)
                continue
            try:
                StoreDict([], self.dest)(parser, namespace, [text])
            except (NameError, SyntaxError) as error:
                raise ValueError(
                    f"{option_string} {text} does not have the form name:value with a Python value ({error}). "
                    "A string needs inner quotes: name:\"'text'\""
                ) from error
            arguments |= getattr(namespace, self.dest)
        setattr(namespace, self.dest, arguments)


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        type=_parse_keyword_argument,
        default=[],
        metavar="NAME:VALUE",
        help="arguments of the environment",
    )
    parser.add_argument(
        "--env-wrapper",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE.CLASS",
        help="wrappers of the environment, the innermost first",
    )


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-cv", description="Control variates for Stable-Baselines3.")
    commands = parser.add_subparsers(required=True, metavar="{compare,variance,train,enjoy}")

    compare_parser = commands.add_parser("compare", help="train several algorithms on several seeds, and compare them")
    compare_parser.set_defaults(run_command=_run_compare)
    add_argument = compare_parser.add_argument
    add_argument("--env", nargs="+", required=True, help="Gymnasium ids, or module:Name")
    _add_env_arguments(compare_parser)
    add_argument(
        "--algos",
        nargs="+",
        help="algorithms or variants, the baseline first (default: ppo stein_ppo stein_ppo_no_critic)",
    )
    add_argument("--config", type=Path, help="a YAML file of named variants; all are run unless --algos selects some")
    add_argument("--seeds", type=_parse_integer, default=5, help="the number of seeds (default: 5)")
    add_argument("--first-seed", type=_parse_integer, default=0, help="(default: 0)")
    add_argument("--steps", type=_parse_integer, default=200_000, help="the step budget of each run (default: 200000)")
    add_argument("--out", type=Path, default="results", help="the output directory (default: results)")
    add_argument("--resume", action="store_true", help="reuse the runs in the output directory")
    add_argument("--no-normalize", action="store_true", help="train without VecNormalize")
    add_argument("--n-envs", type=_parse_integer, default=1, help="environments in each run (default: 1)")
    add_argument("--zoo", action="store_true", help="take each algorithm's settings and wrappers from its Zoo config")
    add_argument("--jobs", type=_parse_integer, help="local processes (default: one per core)")
    add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")

    variance_parser = commands.add_parser("variance", help="measure gradient estimators on a saved model")
    variance_parser.set_defaults(run_command=_run_variance)
    add_argument = variance_parser.add_argument
    add_argument("model", type=Path, help="a model's zip, a model directory of compare, or the directory of a Zoo run")
    add_argument("--env", help="the Gymnasium id or module:Name, for a zip")
    _add_env_arguments(variance_parser)
    add_argument("--stats", type=Path, help="the saved VecNormalize, for a zip")
    add_argument("--config", type=Path, help="a YAML file of named estimators")
    add_argument("--plot", type=Path, help="the path for the plot of error against sample size")
    for name in _MEASUREMENT_ARGUMENTS:
        flag = f"--{name.replace('_', '-')}"
        add_argument(flag, type=_parse_integer, default=argparse.SUPPRESS, help="as in measure_variance")

    for name in _ZOO_SCRIPTS:
        commands.add_parser(name, help=f"the RL Zoo's {name}, with its flags and this package's algorithms")
    return parser


def _read_named_settings(path: Path) -> dict[str, dict[str, Any]]:
    named_settings = read_yaml(path)
    for name, settings in named_settings.items():
        if not isinstance(settings, dict | None):
            raise ValueError(f"{name} in {path} must map arguments to values, not be {settings!r}")
    return {name: settings or {} for name, settings in named_settings.items()}


def _run_compare(options: argparse.Namespace) -> int:
    if options.seeds < 1:
        raise ValueError(f"--seeds {options.seeds} is not allowed: use an integer of at least 1")
    config = {} if options.config is None else _read_named_settings(options.config)
    variants = {}
    for name in options.algos or config or DEFAULT_VARIANTS:
        kwargs = dict(config.get(name, {}))
        variants[name] = Variant(
            algorithm=kwargs.pop("algorithm", name),
            normalize=kwargs.pop("normalize", not options.no_normalize),
            n_envs=kwargs.pop("n_envs", options.n_envs),
            zoo=kwargs.pop("zoo", options.zoo),
            kwargs=kwargs,
        )
    try:
        comparison = compare(
            options.env,
            variants,
            seeds=range(options.first_seed, options.first_seed + options.seeds),
            steps=options.steps,
            env_kwargs=dict(options.env_kwargs),
            env_wrappers=options.env_wrapper,
            out=options.out,
            resume=options.resume,
            jobs=options.jobs,
            scheduler=options.scheduler,
        )
    except KeyboardInterrupt:
        print(f"sb3-cv: interrupted. The finished runs are in {options.out}: add --resume to continue", file=sys.stderr)
        raise
    contents = "report, plots, runs and models" if comparison.records else "tracebacks"
    print(comparison, f"The {contents} are in {options.out}", sep="\n\n")
    return 1 if comparison.failures else 0


def _run_variance(options: argparse.Namespace) -> int:
    importlib.import_module("scipy")  # the report needs it, after minutes of measurement
    estimators = None if options.config is None else _read_named_settings(options.config)
    figure = Figure((8.5, 4.5), layout="constrained")
    if options.plot is not None:
        suffixes = figure.canvas.get_supported_filetypes()
        if options.plot.suffix[1:].lower() not in suffixes:
            raise ValueError(f"--plot {options.plot} needs one of the suffixes {', '.join(suffixes)}")
        options.plot.parent.mkdir(parents=True, exist_ok=True)
    sizes = {name: getattr(options, name) for name in _MEASUREMENT_ARGUMENTS if name in options}
    report = measure_variance(_load_model(options), estimators, **sizes)
    print(report)
    if options.plot is not None:
        report.plot(figure.add_subplot())
        figure.savefig(options.plot, dpi=150)
    return 0


def _load_model(options: argparse.Namespace) -> Any:
    """Return the model that the arguments of ``variance`` name, with its environment."""
    model_path = options.model
    stats_path = options.stats
    if (model_path / "model.zip").is_file():  # a model directory of compare
        if stats_path is None and (model_path / "vecnormalize.pkl").exists():
            stats_path = model_path / "vecnormalize.pkl"
        _check_env_flags(model_path, options)
        model_path /= "model.zip"
    if model_path.is_dir():
        if options.env or options.stats or options.env_kwargs or options.env_wrapper:
            raise ValueError("A Zoo run has its own environment and statistics: remove --stats and the --env flags")
        model_path, env = open_run(options.model)
        algorithm_name = read_model_file(model_path).algorithm_name
    else:
        model_file = read_model_file(model_path)
        algorithm_name = model_file.algorithm_name
        if options.env is None:
            raise ValueError("A zip does not name its environment: pass --env, and any --env-kwargs and --env-wrapper")
        env = make_task_env(options.env, dict(options.env_kwargs), options.env_wrapper)
        if stats_path is not None:
            env = VecNormalize.load(stats_path, env)
        elif json.loads(zipfile.Path(model_file.archive, "data").read_bytes()).get("_last_original_obs") is not None:
            raise ValueError(f"{model_path} was trained under VecNormalize: pass its statistics with --stats")
    classes: dict[str, Any] = {each.__name__: each for each in (PPO, TRPO, A2C, MaskablePPO, RecurrentPPO)}
    classes |= {name: getattr(sb3_cv, name) for name in sb3_cv.__all__ if hasattr(getattr(sb3_cv, name), "learn")}
    if algorithm_name not in classes:
        raise ValueError(f"{model_path} was saved by {algorithm_name}; variance takes {', '.join(classes)}")
    return classes[algorithm_name].load(model_path, env, device="cpu")


def _check_env_flags(model_directory: Path, options: argparse.Namespace) -> None:
    """Raise if the flags omit an argument or a wrapper of the run that ``compare`` stored beside a model.

    The run file cannot supply them, because it stores tuples as lists and other objects as text.
    """
    directory = model_directory.resolve()
    run_path = directory.parent.parent / "runs" / f"{directory.name}.json"
    if not run_path.exists():
        return
    settings = read_run(run_path)["settings"]
    has_all_kwargs = settings["env_kwargs"].keys() <= dict(options.env_kwargs).keys()
    if not has_all_kwargs or len(options.env_wrapper) < len(settings["env_wrappers"]):
        raise ValueError(
            f"{model_directory} was trained on {settings['task']} with the arguments {settings['env_kwargs']} and the "
            f"wrappers {settings['env_wrappers']}: pass them with --env-kwargs and --env-wrapper"
        )


def _run_zoo_script(script: str, arguments: list[str]) -> int:
    module = importlib.import_module(f"rl_zoo3.{script}")
    register()
    # Translate ``--env module:Name`` into the Zoo's flags, which it stores with the run.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    parser.add_argument("--gym-packages", nargs="+", default=[])
    options, _ = parser.parse_known_args(arguments)
    if ":" in options.env:
        packages = [*options.gym_packages, options.env.partition(":")[0]]
        arguments = [*arguments, "--env", resolve_env_id(options.env), "--gym-packages", *packages]
    # ``train`` writes to logs. With its own default directory, ``enjoy`` would download a model that it cannot find.
    with (
        patch.object(sys, "argv", [f"sb3-cv {script}", "-f", "logs", *arguments]),
        patch.object(module, "StoreDict", _StoreZooArguments),
    ):
        getattr(module, script)()
    return 0
