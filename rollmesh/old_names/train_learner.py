"""`TrainLearner`, which was a `LearnerClient` and its Ray Train transport in one."""

from rollmesh.actors.learner_link import WorkerStarted
from rollmesh.actors.weight_store import StoredWeights
from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.cluster.plan import Plan
from rollmesh.cluster.ray_learner import RayTransport
from rollmesh.config import Config
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.info import ModelInfo


class TrainLearner(LearnerClient):
    def __init__(
        self, name: str, config: Config, model: ModelInfo, plan: Plan, weights: StoredWeights, logs: str, scratch: str
    ) -> None:
        super().__init__(weights)
        self._workers = RayTransport(name, LearnerSettings.of(config), model, plan, logs, scratch)
        self.connect(self._workers)

    async def started(self) -> list[WorkerStarted]:
        return await self._workers.started()

    def check(self) -> None:
        self._workers.check()

    async def stop(self, wait: float) -> None:
        await self._workers.stop(wait)
