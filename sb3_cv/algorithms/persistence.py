"""``save``, ``load`` and their counterparts for the replay buffer."""

import io
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch as th

from sb3_cv.algorithms.settings import ConfiguredAlgorithm
from sb3_cv.config import DecayingDefault
from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.critic.trial import CriticTrial
from sb3_cv.rollout.replay_buffer import ReplayBuffer
from sb3_cv.serialization.model_file import ModelFile, read_model_file, write_model_file
from sb3_cv.serialization.model_state import is_compatible_critic, restore_critic, serialize_critic
from sb3_cv.serialization.replay_file import read_replay_file, write_replay_file
from sb3_cv.serialization.streams import PathOrFile, get_file_name

# ``get_parameters`` keeps the parent's keys, because SB3 rejects any other and users iterate over their tensors.
_METADATA_KEY = "sb3_cv.state"
# SB3's ``save`` writes the result of ``get_parameters``, and the zip has its own member for that state.
_is_saving = ContextVar("is_saving", default=False)


class PersistentAlgorithm(ConfiguredAlgorithm):
    """Reads the zips of ``algorithm_name`` and of its SB3 parent ``parent_name``."""

    algorithm_name: ClassVar[str]
    parent_name: ClassVar[str]
    _critic_trial: CriticTrial | None = None  # while logged data is being tested

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        """The critic's replay buffer, or ``None`` without a critic."""
        return None if self.critic is None else self.critic.replay_buffer

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as the parent does, with the critic but without its replay buffer.

        :param path: A file object, or a path, which is replaced only after the new file is complete.
        :param exclude: Further attributes to omit, as in SB3.
        :param include: Omitted attributes to save, as in SB3.
        """
        archive = io.BytesIO()
        token = _is_saving.set(True)
        try:
            super().save(archive, exclude, include)
        finally:
            _is_saving.reset(token)
        state = self._serialize_state()
        state["decaying"] = [name for name, value in vars(self).items() if isinstance(value, DecayingDefault)]
        options = self._get_options()
        if (critic_class := options["critic_class"]) is not None:
            if not isinstance(critic_class, str):
                critic_class = f"{critic_class.__module__}:{critic_class.__qualname__}"
            state |= {"critic_class": critic_class, "critic_kwargs": options["critic_kwargs"]}
        write_model_file(path, ModelFile(archive=archive, algorithm_name=self.algorithm_name, state=state))

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a zip of this class or of its SB3 parent. The parent's keeps its settings and gets a new critic.

        :param path: A path or a file object.
        :param env: The environment for further training, of any type that the constructor takes.
        :param device: The device of the policy and the critic.
        :param custom_objects: Replacements for saved attributes, as in SB3.
        :param print_system_info: Whether to print the saved and the current library versions.
        :param force_reset: Whether to reset ``env`` before training.
        :param kwargs: Settings that replace the saved ones.
        """
        file_name = get_file_name(path)
        model_file = read_model_file(path)
        if model_file.algorithm_name not in (cls.algorithm_name, cls.parent_name):
            raise ValueError(f"{file_name} was saved by {model_file.algorithm_name}, which {cls.__name__} cannot load")
        replacements = custom_objects or {}
        kwargs = {name: replacements.get(name, value) for name, value in model_file.missing_options.items()} | kwargs
        model = super().load(model_file.archive, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        for name in set(model_file.state.get("decaying", ())) - {*kwargs, *(custom_objects or ())}:
            setattr(model, name, DecayingDefault(getattr(model, name)))
        model._setup_lr_schedule()
        try:
            model._restore_state(model_file.state)
        except RuntimeError as error:
            raise ValueError(f"The critic in {file_name} does not fit the given options: {error}") from error
        return model

    def get_parameters(self) -> dict[str, dict]:
        """Return the parent's state dictionaries. The metadata of the policy's holds the critic or the baseline."""
        parameters = super().get_parameters()
        if not _is_saving.get():
            policy_state: Any = parameters["policy"]
            policy_state._metadata[_METADATA_KEY] = self._serialize_state()
        return parameters

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load parameters in place, as the parent does, with the critic or the baseline if both sides have one.

        :param load_path_or_dict: A model zip, as a path or a file object, or the result of ``get_parameters``.
        :param exact_match: As in SB3.
        :param device: The device onto which a zip is read.
        """
        if isinstance(load_path_or_dict, dict):
            parameters: Any = load_path_or_dict
            state = getattr(parameters.get("policy"), "_metadata", {}).get(_METADATA_KEY, {})
        else:
            model_file = read_model_file(load_path_or_dict)
            parameters = model_file.archive
            state = model_file.state
        super().set_parameters(parameters, exact_match, device)
        if self.critic is not None and "control" in state and not is_compatible_critic(self.critic, state["control"]):
            message = "The given critic has another structure, so only the policy was loaded"
            warnings.warn(f"{message}: compare options such as critic_arch and critic_features", stacklevel=2)
        else:
            self._restore_state(state)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the critic's replay buffer as a numpy ``.npz`` archive.

        :param path: A file object, or a path, which gets SB3's suffix ``.pkl`` if it has none.
        """
        if self.replay_buffer is None:
            # The Zoo calls this for every model that has the method, before it saves the normalization statistics.
            warnings.warn(f"This {type(self).__name__} has no critic, so no replay buffer was saved", stacklevel=2)
            return
        write_replay_file(path, self._select_saved_critic().replay_buffer.copy_transitions())

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Replace the contents of the critic's replay buffer with the newest saved rows that fit.

        :param path: A path or a file object.
        :param truncate_last_traj: Accepted as in SB3. Every stored rollout already ends in a truncation.
        """
        replay_buffer = self.replay_buffer
        if replay_buffer is None:
            warnings.warn(f"This {type(self).__name__} has no critic, so no replay buffer was loaded", stacklevel=2)
            return
        transitions = read_replay_file(path, template=replay_buffer.storage)
        if self._critic_trial is not None:  # the logged data is replaced too
            self.critic = self._critic_trial.control
            self._critic_trial = None
            replay_buffer = self.critic.replay_buffer
        replay_buffer.clear_transitions()
        replay_buffer.add_recorded_transitions(transitions, self.n_envs * (self.n_steps + 1))

    def _select_saved_critic(self) -> ControlVariate:
        assert self.critic is not None
        if self._critic_trial is None:
            return self.critic
        self._warn_once("The logged data is still being tested, so it is not saved: add it again after loading")
        return self._critic_trial.control

    def _serialize_state(self) -> dict[str, Any]:
        """Return what SB3 does not save, as tensors and plain values."""
        return {} if self.critic is None else {"control": serialize_critic(self._select_saved_critic())}

    def _restore_state(self, state: dict[str, Any]) -> None:
        if self.critic is not None and "control" in state:
            trial = self._critic_trial
            for critic in [self.critic] if trial is None else [trial.candidate, trial.control]:
                restore_critic(critic, state["control"])

    def _excluded_save_params(self) -> list[str]:
        # The parent could not unpickle ``critic_class`` without its module, so the state holds its path.
        return [*super()._excluded_save_params(), "critic_class", "critic_kwargs", "_critic_trial"]
