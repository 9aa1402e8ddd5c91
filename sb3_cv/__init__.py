"""Control variates for Stable-Baselines3: change ``PPO`` to ``SteinPPO`` and learn from fewer samples."""

# Lazy imports (PEP 810) let ``sb3-cv --help`` answer without importing torch.
__lazy_modules__ = [
    "sb3_cv.algorithms.maskable_stein_ppo",
    "sb3_cv.algorithms.qprop",
    "sb3_cv.algorithms.recurrent_stein_ppo",
    "sb3_cv.algorithms.stein_ppo",
    "sb3_cv.algorithms.stein_trpo",
    "sb3_cv.algorithms.vanilla_pg",
    "sb3_cv.rollout.logged_data",
    "sb3_cv.rollout.vector_env",
]

from sb3_cv.algorithms.maskable_stein_ppo import MaskableSteinPPO
from sb3_cv.algorithms.qprop import QPropPG
from sb3_cv.algorithms.recurrent_stein_ppo import RecurrentSteinPPO
from sb3_cv.algorithms.stein_ppo import SteinPPO
from sb3_cv.algorithms.stein_trpo import SteinTRPO
from sb3_cv.algorithms.vanilla_pg import VanillaPG
from sb3_cv.rollout.logged_data import LoggedData
from sb3_cv.rollout.vector_env import GymnasiumVecEnv

__all__ = [
    "GymnasiumVecEnv",
    "LoggedData",
    "MaskableSteinPPO",
    "QPropPG",
    "RecurrentSteinPPO",
    "SteinPPO",
    "SteinTRPO",
    "VanillaPG",
]
