# RL Zoo settings for all algorithms. Whatever is left out is the class's default.

default: &default  # the policy follows the observation space
  n_timesteps: 1e6
  normalize: "dict(norm_obs=False, norm_reward=True)"

atari:
  policy: CnnPolicy
  n_timesteps: 1e7
  n_envs: 8
  frame_stack: 4
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper

# Classic control
CartPole-v1: &short
  <<: *default
  n_timesteps: 2e5
  normalize: true
Pendulum-v1: *short
Acrobot-v1: *short
MountainCar-v0: &normalized
  <<: *default
  normalize: true
MountainCarContinuous-v0:  # needs noise that is correlated in time
  <<: *short
  use_sde: true
  policy_kwargs: "dict(log_std_init=-2)"

# Box2D
LunarLander-v3: *normalized
LunarLanderContinuous-v3: *normalized
BipedalWalker-v3: *normalized
BipedalWalkerHardcore-v3: &long
  <<: *normalized
  n_timesteps: 1e7
CarRacing-v3:
  <<: *default
  policy: CnnPolicy
  n_envs: 8
  frame_stack: 2

# MuJoCo
Ant-v4: *normalized
Ant-v5: *normalized
HalfCheetah-v4: *normalized
HalfCheetah-v5: *normalized
Hopper-v4: *normalized
Hopper-v5: *normalized
Humanoid-v4: *normalized
Humanoid-v5: *normalized
HumanoidStandup-v4: *long
HumanoidStandup-v5: *long
InvertedDoublePendulum-v4: *normalized
InvertedDoublePendulum-v5: *normalized
InvertedPendulum-v4: *normalized
InvertedPendulum-v5: *normalized
Pusher-v4: *normalized
Pusher-v5: *normalized
Reacher-v4: *normalized
Reacher-v5: *normalized
Swimmer-v4: &swimmer  # a stroke pays off only hundreds of steps later
  <<: *normalized
  gamma: 0.9999
Swimmer-v5: *swimmer
Walker2d-v4: *normalized
Walker2d-v5: *normalized
