"""All that a run's memory depends on, in a form that another process can take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollmesh.algorithms.registry import needs_reference
from rollmesh.config import Config
from rollmesh.config.schema import is_users
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.info import ModelInfo

_SCREEN = 1920, 1080  # assumed where a task does not bound its pictures
_ONE_SIZE = 1024**2  # the most pixels of the towers that take a single size


@dataclass(frozen=True)
class Job:
    """`placement` is "apart", "colocated", or "local" for one process. A call shows at most `pictures`, by their sizes.

    With a served Policy there are no `replicas`. `episodes` is how many are played at once. vLLM sets memory aside for
    a picture of `profiled_pixels`.
    """

    model: ModelInfo
    settings: LearnerSettings
    placement: str
    replicas: int
    pictures: tuple[tuple[int, int], ...]
    episodes: int
    checkpoints: int
    profiled_pixels: int

    @classmethod
    def of(cls, config: Config, model: ModelInfo, placement: str) -> "Job":
        settings = LearnerSettings.of(config)
        if is_users(config.algorithm.loss):  # a built-in one takes its place, with all that it may ask for
            kl = {"coef": 1.0} if needs_reference(config) else {}
            algorithm = config.algorithm.model_copy(update={"loss": "clip", "entropy_coef": 1.0})
            settings = replace(settings, algorithm=algorithm, kl=config.kl.model_copy(update=kl))
        replicas = 1 if placement == "local" else 0 if config.engine.attach else config.engine.replicas
        # The oldest checkpoint goes only once a new one is whole.
        checkpoints = config.run.keep + (config.run.keep_best and config.eval.every > 0) + 1
        pictures, profiled = _pictures(config, model), _profiled_pixels(model.shown_by(config.tasks.values()))
        return cls(model, settings, placement, replicas, pictures, _episodes(config), checkpoints, profiled)

    @property
    def workers(self) -> int:
        return 1 if self.placement == "local" else self.settings.learner.workers

    @property
    def takes_turns(self) -> bool:
        return self.placement != "apart"

    def value(self, key: str) -> Any:
        section, name = key.split(".")
        return self.placement if section == "cluster" else getattr(getattr(self.settings, section), name)

    def changed(self, keys: Mapping[str, Any]) -> "Job":
        """As with these config keys."""
        settings = self.settings
        for key, value in keys.items():
            section, name = key.split(".")
            if section != "cluster":
                settings = replace(settings, **{section: getattr(settings, section).model_copy(update={name: value})})
        adapter = settings.model.adapter
        model = replace(
            self.model,
            context=keys.get("model.max_context", self.model.context),
            adapter=adapter,
            freeze_vision=settings.model.freeze_vision or bool(adapter),
        )
        return replace(self, model=model, settings=settings, placement=keys.get("cluster.placement", self.placement))


def _pictures(config: Config, model: ModelInfo) -> tuple[tuple[int, int], ...]:
    """A model that is a language model too is taken to see pictures only where a task has settings for them."""
    tasks = [config.tasks[entry.task] for entry in config.data.train]
    tasks = [task for task in tasks if task.images.max_side or task.images.keep or not model.optional_images]
    if not (model.image_token and tasks):
        return ()
    sizes = [(task.images.max_side,) * 2 if task.images.max_side else _SCREEN for task in tasks]
    width, height = max(sizes, key=lambda size: size[0] * size[1])
    return ((width, height),) * max(task.images.keep or task.max_turns for task in tasks)


def _profiled_pixels(model: ModelInfo) -> int:
    if not model.image_token:
        return 0
    from rollmesh.engines.vllm_images import pixel_range

    pixels = pixel_range(model)
    return pixels[1] if pixels else _ONE_SIZE


def _episodes(config: Config) -> int:
    rollout, total = config.rollout, 0
    for entry in config.data.train:
        task = config.tasks[entry.task]
        ahead = (entry.groups or rollout.groups) * (entry.n or rollout.n) * (1 + rollout.max_staleness)
        total += min(ahead, task.max_concurrent, len(task.machines) or ahead)
    return total
