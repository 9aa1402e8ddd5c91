"""User-defined subclasses of SB3 components that several test modules use."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution, MultiCategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch.utils.checkpoint import checkpoint

from envs import RandomObservationEnv


class ShiftedMeanPolicy(ActorCriticPolicy):
    """Adds 0.7 to the mean and subtracts 1 from ``log_std`` in every action distribution that SB3 builds."""

    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.action_net(latent_pi) + 0.7, self.log_std - 1)


class NegatedAdvantageBuffer(RolloutBuffer):
    """Counts the calls of ``add``, and multiplies the advantages of each minibatch by -3."""

    def add(self, *args):
        self.add_call_count = getattr(self, "add_call_count", 0) + 1
        super().add(*args)

    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(advantages=-3 * samples.advantages)


class FunctionCallback(BaseCallback):
    """Calls the given functions with itself as the argument. Training stops when ``on_step`` returns ``False``."""

    def __init__(self, on_step=None, on_rollout_end=None):
        super().__init__()
        self.step_function = on_step
        self.rollout_end_function = on_rollout_end

    def _on_step(self):
        return self.step_function is None or self.step_function(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end_function is not None:
            self.rollout_end_function(self)


class AutoregressiveDistribution(MultiCategoricalDistribution):
    """Two binary choices. The first one shifts the logits of the second."""

    def proba_distribution(self, action_logits):
        self.logits = action_logits
        return self

    def condition_on(self, first_choices):
        shifts = th.nn.functional.pad(3.0 * first_choices[:, None], (3, 0))
        super().proba_distribution(self.logits + shifts)

    def log_prob(self, actions):
        self.condition_on(actions[:, 0])
        return super().log_prob(actions)

    def sample(self):
        first_choices = th.distributions.Categorical(logits=self.logits[:, :2]).sample()
        self.condition_on(first_choices)
        return th.stack([first_choices, self.distribution[1].sample()], 1)


class AutoregressivePolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = AutoregressiveDistribution([2, 2])
        super()._build(lr_schedule)


class MixedActionDistribution(DiagGaussianDistribution):
    """The inherited Gaussian covers only the first of two coordinates. The second is uniform noise."""

    def log_prob(self, actions):
        return super().log_prob(actions[:, :1])

    def sample(self):
        gaussian_part = super().sample()
        return th.cat([gaussian_part, th.rand_like(gaussian_part)], 1)


class MixedActionPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = MixedActionDistribution(1)
        super()._build(lr_schedule)


class InstanceExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, encoder):
        super().__init__(observation_space, encoder.out_features)
        self.encoder = encoder

    def forward(self, observations):
        return self.encoder(observations)


class LinearExtractor(InstanceExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, th.nn.Linear(get_flattened_obs_dim(observation_space), 4))


class CheckpointedExtractor(LinearExtractor):
    def forward(self, observations):
        return checkpoint(th.tanh, self.encoder(observations), use_reentrant=True)


class NanRemovingExtractor(LinearExtractor):
    def forward(self, observations):
        return self.encoder(observations.nan_to_num())


class SequenceExtractor(LinearExtractor):
    """Returns two tokens of width 4."""

    def forward(self, observations):
        return th.stack([self.encoder(observations), self.encoder(-observations).square()], 1)


class TupleExtractor(LinearExtractor):
    def forward(self, observations):
        return self.encoder(observations), observations


class ConvolutionExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, memory_format):
        super().__init__(observation_space, 16)
        self.convolution = th.nn.Conv2d(3, 4, 2).to(memory_format=memory_format)

    def forward(self, observations):
        return self.convolution(observations).flatten(1)


def make_reducing_policy(reduce_features):
    """Return a policy class whose ``mlp_extractor`` first converts the features to one vector."""

    class ReducingMlpExtractor(MlpExtractor):
        def forward_actor(self, features):
            return super().forward_actor(reduce_features(features))

        def forward_critic(self, features):
            return super().forward_critic(reduce_features(features))

    class ReducingPolicy(ActorCriticPolicy):
        def _build_mlp_extractor(self):
            self.mlp_extractor = ReducingMlpExtractor(self.features_dim, [8], th.nn.Tanh, "cpu")

    return ReducingPolicy


SequencePolicy = make_reducing_policy(lambda tokens: tokens.mean(1))
TuplePolicy = make_reducing_policy(lambda features: features[0])
NanRemovingPolicy = make_reducing_policy(th.nan_to_num)


class NanPaddedEnv(RandomObservationEnv):
    def observe(self):
        observation = super().observe()
        observation[observation > 3] = np.nan
        return observation


class ListRewardWrapper(VecEnvWrapper):
    """Returns the rewards as a list and the done flags as integers."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards.tolist(), dones.astype(np.uint8), infos


class CategoryValues(th.nn.Module):
    """A user's critic for discrete actions."""

    def __init__(self, feature_size, action_size, width=32):
        super().__init__()
        layers = [th.nn.Linear(feature_size, width), th.nn.Tanh(), th.nn.Linear(width, action_size)]
        self.layers = th.nn.Sequential(*layers)

    def forward(self, features):
        return self.layers(features)


class ActionValue(CategoryValues):
    """A user's critic for Box actions."""

    def __init__(self, feature_size, action_size, width=32):
        super().__init__(feature_size + action_size, 1, width)

    def forward(self, features, actions):
        return self.layers(th.cat([features, actions], 1))
