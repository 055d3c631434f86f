"""A run's parts as plain objects in the calling process: `cluster.local=true`. Nothing here imports Ray."""

import gc
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack

from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.driver.preflight import Findings
from rollmesh.driver.run import Run
from rollmesh.engines import create_engine
from rollmesh.engines.runner import EngineRunner
from rollmesh.errors import InputError
from rollmesh.harness.debugging import one_breakpoint_at_a_time
from rollmesh.harness.local_sessions import LocalSessions
from rollmesh.learner.settings import LearnerSettings
from rollmesh.loop import Learner
from rollmesh.models.weights import Chunk, copied
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.serve import viewer
from rollmesh.sizing.check import fitted_settings
from rollmesh.sizing.host import this_host
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.types import BASE_VERSION, Completion, Group, GroupSpec, OpenGroup, Report, Request
from rollmesh.utils.shutdown import in_thread


class _Weights:
    """A `WeightSink` and a `WeightSource`."""

    def __init__(self) -> None:
        self.newest: tuple[int, Callable[[], Iterable[Chunk]]] = BASE_VERSION, tuple

    def publish(self, version: int, chunks: Iterable[Chunk]) -> None:
        copies = list(map(copied, chunks))
        self.newest = version, lambda: copies

    def latest(self) -> tuple[int, Iterable[Chunk]]:
        version, chunks = self.newest
        return version, chunks()


class LocalMesh:
    """The run's `Batches`, beside its `learner`. On a GPU, the engine and the learner take turns."""

    _collection: Collection

    def __init__(self, run: Run, found: Findings) -> None:
        self._run, self._config, self._found = run, run.config, found
        self._trains = run.training and not run.config.dry_run
        self._weights = _Weights()
        self._exits = AsyncExitStack()
        self._engine: EngineRunner | None = None
        self._learner: LearnerClient | None = None
        self._gpu = False

    @property
    def learner(self) -> Learner | None:
        """Once it has started, unless nothing is trained."""
        return self._learner

    async def fix_weights(self, checkpoint: Checkpoint | None, or_served: bool) -> int:
        if checkpoint:
            self._weights.newest = checkpoint.step, lambda: checkpoint.chunks("model")
        return self._weights.newest[0]

    async def start(self) -> None:
        config, found, say = self._config, self._found, self._run.console.say
        say(f"starting in this process, with {found.model.name}")
        if threading.current_thread() is not threading.main_thread():
            self._run.console.warn("this is not the main thread, so signal.alarm will fail in environments and rewards")
        self._exits.enter_context(one_breakpoint_at_a_time())
        if config.run.viewer:
            logs = self._run.folder.path / "logs"
            self._exits.callback(viewer.mount(logs))
            say(f"viewer: {viewer.address(logs) or 'not started; see logs/driver.log'}")
        if found.server:
            self._exits.push_async_callback(found.server.close)
        elif not config.dry_run:
            self._find_gpu()
        hardware = this_host(local=True) if self._gpu and self._trains else None
        settings = await in_thread(lambda: fitted_settings(config, found.model, "local", hardware, self._run.console))
        sampler = found.server or await self._start_engine()
        if self._trains:  # after the engine, since Transformers cannot load two models at once in one process
            await self._start_learner(settings)
        sessions = LocalSessions(config.tasks, found.machines)
        self._collection = Collection(config.tasks, sessions, sampler, Renderer(found.model), config.faults.retries)
        self._run.came_up()

    async def stop(self) -> None:
        await self._exits.aclose()
        self._engine = self._learner = None
        self._weights.newest = BASE_VERSION, tuple
        vars(self).pop("_collection", None)
        gc.collect()  # a notebook goes on, and wants the models' memory back

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        if self._learner:
            await self._learner.release_gpus()
        return await self._collection.collect(specs, version)

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        if self._learner:
            await self._learner.release_gpus()
        await self._collection.play(groups, version, report)

    async def probe(self, request: Request) -> list[Completion]:
        if self._learner:
            await self._learner.release_gpus()
        return await self._collection.probe(request, replicas=1)

    def _find_gpu(self) -> None:
        from rollmesh.models.device import pick_device

        self._gpu = pick_device(0).type == "cuda"
        if self._gpu and self._trains and self._config.rollout.max_staleness:
            raise InputError(
                "rollout.max_staleness above 0 samples during the update, and with cluster.local=true the two take "
                "turns at one GPU"
            )

    async def _start_engine(self) -> EngineRunner:
        settings, model, gpu = self._config.engine, self._found.model, self._gpu
        if settings.name == "auto" and not (gpu or settings.vllm):  # on a CPU vLLM takes longer to start than it saves
            settings = settings.model_copy(update={"name": "transformers"})
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        shared = gpu and self._trains
        engine = self._engine = EngineRunner(lambda: create_engine(settings, model, gpu, shared), self._weights)
        self._exits.push_async_callback(in_thread, engine.close)
        self._run.console.say(f"Policy ready: {await engine.ready()}")
        return engine

    async def _start_learner(self, settings: LearnerSettings) -> None:
        from rollmesh.cluster.local_learner import ThreadTransport

        assert self._engine
        if self._gpu:
            await self._engine.sleep()
        transport = ThreadTransport()
        self._exits.push_async_callback(transport.stop)
        description = await transport.start(settings, self._found.model)
        self._learner = LearnerClient(self._weights, self._engine.sleep if self._gpu else None)
        self._learner.connect(transport)
        self._run.console.say(f"Learner ready: {description}")
