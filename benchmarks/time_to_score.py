"""Wall-clock time to a training return, start-up included: ``python -m benchmarks.time_to_score``.

Each run is a new process, pinned to one core. Its result is stored at once, so the benchmark can be resumed.
"""

import json
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

import psutil

from benchmarks.publish import MUJOCO_TASKS, SEEDS, publish_section
from sb3_cv.tables import format_markdown_table
lazy from benchmarks.store import get_record_path, load_or_train
lazy from sb3_cv import SteinPPO
lazy from sb3_cv.experiments import Variant
lazy from sb3_cv.experiments.runs import EpisodeRecorder, Run

TARGETS = dict(zip(MUJOCO_TASKS, (3000, 1500, 1500), strict=True))
PEERS = ("SB3 PPO", "SB3 PPO, Zoo settings", "SBX PPO", "SBX SAC")
EPISODE_WINDOW = 10  # episodes whose mean return must reach the target
TIMEOUT_SECONDS = 300
PEER_TIMEOUT_FACTOR = 4  # a peer is stopped after this many times our median


def train_to_target(name: str, task: str, seed: int, deadline: float) -> None:
    """Train in the child process until the target return or the deadline, and print the result as JSON.

    :param name: "SteinPPO" or one of ``PEERS``.
    :param task: A key of ``TARGETS``.
    :param seed: The seed of the run.
    :param deadline: A value of ``time.time()``.
    """

    class TargetCallback(EpisodeRecorder):
        def _on_step(self) -> bool:
            super()._on_step()
            recent_returns = self.episodes["return"][-EPISODE_WINDOW:]
            score = sum(recent_returns) / EPISODE_WINDOW
            if score < TARGETS[task] and time.time() < deadline:
                return True
            print(json.dumps({"reached": score >= TARGETS[task], "score": score, "time": time.time()}))
            return False

    if name == "SB3 PPO, Zoo settings":  # the Zoo has them for v4 only
        variant = Variant("ppo", zoo=True).resolve_for_task(task.replace("-v5", "-v4"))
    else:
        algorithm = {"SteinPPO": "stein_ppo", "SB3 PPO": "ppo", "SBX PPO": "sbx:PPO", "SBX SAC": "sbx:SAC"}[name]
        variant = Variant(algorithm, normalize=name != "SBX SAC")
    Run(task, variant, 0, seed).build_model()[0].learn(10**7, TargetCallback())


def time_run(cores: queue.Queue, name: str, task: str, seed: int, timeout: float) -> dict:
    """Return the stored result of a run, after training it in a child process if it is missing.

    :param cores: The indices of the idle cores.
    :param name: "SteinPPO" or one of ``PEERS``.
    :param task: A key of ``TARGETS``.
    :param seed: The seed of the run.
    :param timeout: In seconds, including the start of the process.
    """

    def train() -> dict:
        core = cores.get()
        start = time.time()
        command = [sys.executable, "-m", __spec__.name, json.dumps([core, name, task, seed, start + timeout])]
        try:
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        finally:
            cores.put(core)
        result = json.loads(output.splitlines()[-1])
        return result | {"seconds": result["time"] - start}

    # The peers are timed again with each of this package's releases, because the table holds ratios.
    return load_or_train(get_record_path(f"{task}, time of {name} {seed} {timeout:.0f}", SteinPPO), train)


def main() -> None:
    cores: queue.Queue = queue.Queue()
    for core in psutil.Process().cpu_affinity():
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:

        def submit_runs(name: str, task: str, timeout: float) -> list:
            return [pool.submit(time_run, cores, name, task, seed, timeout) for seed in SEEDS]

        futures = {(task, "SteinPPO"): submit_runs("SteinPPO", task, TIMEOUT_SECONDS) for task in TARGETS}
        median_seconds = {
            task: median(run.result()["seconds"] for run in futures[task, "SteinPPO"]) for task in TARGETS
        }
        futures |= {
            (task, peer): submit_runs(peer, task, PEER_TIMEOUT_FACTOR * median_seconds[task])
            for task in TARGETS
            for peer in PEERS
        }
        rows = []
        for task, name in sorted(futures, key=lambda key: key[0]):
            runs = [future.result() for future in futures[task, name]]
            seconds = ", ".join(f"{run['seconds']:.0f}" if run["reached"] else "stopped" for run in runs)
            median_run = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
            ratio = f"{'' if median_run['reached'] else 'over '}{median_run['seconds'] / median_seconds[task]:.1f}"
            stopped = [run["score"] for run in runs if not run["reached"]]
            rows.append([f"{task} to {TARGETS[task]:,}", name, seconds, ratio, mean(stopped) if stopped else ""])
    publish_section(
        "time_to_score",
        format_markdown_table(
            ["Task", "Algorithm", "Seconds, by seed", "Median ÷ SteinPPO's", "Return when stopped"], rows
        ),
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        core, *job = json.loads(sys.argv[1])
        psutil.Process().cpu_affinity([core])  # before torch or JAX count the cores
        train_to_target(*job)
    else:
        main()
