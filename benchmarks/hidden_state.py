"""The maskable and the recurrent class beside their parents: ``python -m benchmarks.hidden_state [TABLE]``."""

import sys
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
from sb3_contrib.common.envs import InvalidActionEnvDiscrete

from benchmarks.publish import FIRST_SEED, publish_section
from benchmarks.scaling import compare_workloads, load_workload_run
from benchmarks.workloads import Workload
from examples.dispatch import Dispatch
from examples.knapsack import Knapsack
from sb3_cv.experiments import Variant
from sb3_cv.experiments.curves import Curves
from sb3_cv.tables import format_markdown_table

SEEDS = range(FIRST_SEED, FIRST_SEED + 5)
MASKABLE = Variant("maskable_stein_ppo", {"n_steps": 128, "learning_rate": 1e-3, "gamma": 0.99}, n_envs=8)
RECURRENT = Variant(
    "recurrent_stein_ppo",
    {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "gamma": 0.98, "policy_kwargs": {"lstm_hidden_size": 32}},
    n_envs=8,
)


class MaskedTaxi(gym.Wrapper):
    """Gymnasium's Taxi with its factored state as the observation, and its own mask as ``action_masks()``."""

    def __init__(self) -> None:
        env = gym.make("Taxi-v4")
        space = gym.spaces.MultiDiscrete([5, 5, 5, 4])
        super().__init__(gym.wrappers.TransformObservation(env, lambda s: np.array([*env.unwrapped.decode(s)]), space))

    def action_masks(self) -> np.ndarray:
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


WORKLOADS = {
    "Masks: knapsack": Workload(Knapsack, 40_000, MASKABLE),
    "Masks: Taxi": Workload(MaskedTaxi, 60_000, MASKABLE),
    "Masks: sb3-contrib's invalid actions": Workload(partial(InvalidActionEnvDiscrete, 80, 100, 60), 30_000, MASKABLE),
    "Memory: CartPole without velocities": Workload("rl_zoo3.import_envs:CartPoleNoVel-v1", 30_000, RECURRENT),
    "Memory: Pendulum without velocity": Workload("rl_zoo3.import_envs:PendulumNoVel-v1", 30_000, RECURRENT),
    "Memory: POPGym's noisy CartPole": Workload("popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0", 30_000, RECURRENT),
}
DISPATCH = Workload(Dispatch, 10_000, RECURRENT)
# The workload, and whether to train the parent.
DISPATCH_RUNS = {
    "RecurrentSteinPPO": (DISPATCH, False),
    "RecurrentPPO": (DISPATCH, True),
    "MaskablePPO": (replace(DISPATCH, variant=MASKABLE), True),
}


def measure_dispatch() -> str:
    rows = []
    for name, (workload, is_parent) in DISPATCH_RUNS.items():
        records = [load_workload_run(f"Dispatch, {name}", workload, is_parent, seed) for seed in SEEDS]
        returns = Curves.from_records(records).final
        rows.append([name, records[0]["settings"]["steps"], ", ".join(f"{value:.2f}" for value in returns)])
    return format_markdown_table(["Class", "Steps", "Final training return, by seed"], rows)


if __name__ == "__main__":
    for section, marker in {"Masks": "masks", "Memory": "memory_tasks"}.items():
        if sys.argv[1:] in ([], [section]):
            workloads = {name: workload for name, workload in WORKLOADS.items() if name.startswith(section)}
            publish_section(marker, compare_workloads(workloads, SEEDS))
    if sys.argv[1:] in ([], ["Dispatch"]):
        publish_section("dispatch", measure_dispatch())
