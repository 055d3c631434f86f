"""The real loop, episode path, engine and learner in one process, with plain objects in place of Ray's handles."""

import io

import torch

from rollmesh.driver.preflight import run_preflight
from rollmesh.driver.run import Run
from rollmesh.engines import create_engine
from rollmesh.engines.runner import EngineRunner
from rollmesh.harness.guard import GuardedEnv
from rollmesh.learner.worker import LearnerWorker
from rollmesh.loop import Training
from rollmesh.models.weights import copied
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import run_dir
from rollmesh.types import BASE_VERSION
from rollmesh.utils.console import Console
from tests.support.engines import VLLM_ON_GPU

CPU = torch.device("cpu")


class LocalSessions:
    def __init__(self, tasks):
        self.tasks = tasks

    async def open(self, task, isolated):
        return GuardedEnv(self.tasks[task])


class LocalWeights:
    def __init__(self):
        self.version, self.chunks = BASE_VERSION, []

    def publish(self, version, chunks):
        self.version, self.chunks = version, list(map(copied, chunks))

    def latest(self):
        return self.version, self.chunks


class LocalBatches(Collection):
    async def probe(self, request):
        return await super().probe(request, replicas=1)


class LocalLearner:
    def __init__(self, config, model, weights):
        self.worker = LearnerWorker(model, config, CPU)
        self.weights = weights
        self.batches = []

    async def read(self, samples):
        return self.worker.forward(samples)

    async def update(self, samples, *settings):
        self.batches.append(samples)
        return self.worker.update(samples, *settings)

    async def publish(self, version):
        self.worker.publish(self.weights, version)

    async def restore(self, chunk):
        self.worker.restore(chunk)

    async def state(self, part):
        for chunk in self.worker.state(part):
            yield chunk


class LocalMesh:
    """Its parts are attributes, for a test to watch or to break before `train`."""

    def __init__(self, config):
        found = run_preflight(config, training=True)
        self.config = config = found.applied_to(config)
        self.weights = LocalWeights()
        gpu = VLLM_ON_GPU and config.engine.name == "vllm"
        self.sampler = EngineRunner(lambda: create_engine(config.engine, found.model, gpu), self.weights)
        self.renderer = Renderer(found.model)
        self.output = io.StringIO()
        self.run = Run(config, found.schedule, RunFolder(run_dir(config)), Console(self.output))
        self.sampler._created.wait()  # Transformers cannot load two models at once in one process
        self.learner = None if config.dry_run else LocalLearner(config, found.model, self.weights)

    async def train(self, start_from=None):
        config, run = self.config, self.run
        batches = LocalBatches(
            config.tasks, LocalSessions(config.tasks), self.sampler, self.renderer, config.faults.retries
        )
        try:
            with run.folder.claimed("train", config):
                training = Training(run, run.folder.checkpoints.latest(run.console.warn), start_from)
                run.folder.write_config(config)
                with run.summarised():
                    await training.train(batches, self.learner)
        finally:
            self.sampler.stop()
        return run.folder.rows


def tiny_run(model, folder):
    """Overrides for four quick steps in which every group has a gradient and the weights move far."""
    return [
        f"model.path={model}",
        f"run.dir={folder}/run",
        "run.steps=4",
        "tasks.parity={env: tests.support.plugins:Parity, max_turns: 2}",
        "rollout={n: 4, groups: 2, max_tokens: 4}",
        "engine={name: transformers, cache_gib: 0.05}",
        "optim.lr=1e-3",
        "eval={every: 2, episodes: 4}",
    ]


def withhold(mesh, version):
    """Let this version be announced, but with the weights of the one before, so that only log-probs can show it."""
    publish = mesh.weights.publish

    def withholding(number, chunks):
        publish(number, [dict(chunk) for chunk in mesh.weights.chunks] if number == version else chunks)

    mesh.weights.publish = withholding
