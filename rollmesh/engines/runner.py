"""Drives an engine on a thread of its own, and changes its weights as requests ask for newer ones."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

from rollmesh.engines import Discarding, Engine, Pausing, abort_request, close_engine, discard_weights
from rollmesh.errors import Disagreement, Fault, InputError, Lost, RunError
from rollmesh.models.weights import Chunk, load_version
from rollmesh.types import BASE_VERSION, Completion, Request
from rollmesh.utils import tracing
from rollmesh.utils.process_tuning import importing
from rollmesh.utils.redaction import describe
from rollmesh.utils.shutdown import in_thread

log = logging.getLogger(__name__)
_NO_VERSION = BASE_VERSION - 1  # the weights are discarded, or partly loaded


class WeightSource(Protocol):
    def latest(self) -> tuple[int, Iterable[Chunk]]:
        """The newest complete version, and its chunks."""


@dataclass
class _Job:
    """A request; or, with none, the order to sleep. `versions` are by the first token that each was to sample."""

    request: Request | None
    source: WeightSource
    future: asyncio.Future[Any]
    versions: dict[int, int] = field(default_factory=dict)

    @property
    def given_up(self) -> bool:
        return self.future.cancelled()

    def complete(self, completion: Completion) -> None:
        (_, first), *later = self.versions.items()
        updates = tuple(update for update in later if update[0] < len(completion.ids))
        self.resolve(replace(completion, version=first, updates=updates))

    def resolve(self, result: Any) -> None:
        def deliver() -> None:
            if not self.future.done():
                (self.future.set_exception if isinstance(result, Exception) else self.future.set_result)(result)

        if not self.future.get_loop().is_closed():
            self.future.get_loop().call_soon_threadsafe(deliver)


class EngineRunner:
    """A `Sampler`. Once `failure` is set the engine's state is unknown, and it serves nothing more.

    A `lazy` one creates its engine only for `ready` or for a request, and until then counts as asleep.
    """

    def __init__(self, create: Callable[[], Engine], weights: WeightSource, lazy: bool = False) -> None:
        self.version = BASE_VERSION
        self.failure: Exception | None = None
        self._weights = self._loaded_from = weights
        self._inbox: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._arrivals: list[_Job] = []
        self._flying: dict[str, _Job] = {}
        self._keys = map(str, itertools.count())
        self._asleep = self._discarded = False
        self._busy_since: float | None = None
        self._created = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(create, lazy), name="engine", daemon=True)
        self._thread.start()

    async def ready(self) -> str:
        """Wait for the engine to load, and describe it."""
        self._inbox.put([])
        await in_thread(self._created.wait)
        if self.failure:
            raise self.failure
        return self._engine.describe()

    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        return await self._submit(request, self._weights)

    async def sample_from(self, source: WeightSource, request: Request) -> Completion:
        """With the weights of this source. Versions are compared only within sources that are equal."""
        return await self._submit(request, source)

    async def sleep(self) -> None:
        """Finish what is in flight, then free the GPU. The next request wakes the engine."""
        await self._submit(None, self._weights)

    def busy_for(self) -> float:
        """Seconds that the engine has spent on its present step or load."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        """Stop, and wait until the engine has let go of what it holds, in a process that goes on without it."""
        self.stop()
        self._thread.join()
        close_engine(vars(self).pop("_engine", None))

    def _submit(self, request: Request | None, source: WeightSource) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if not self._arrivals:  # requests that arrive together must reach the engine together, to share a pass
            loop.call_soon(self._hand_over)
        self._arrivals.append(_Job(request, source, loop.create_future()))
        return self._arrivals[-1].future

    def _hand_over(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        self._inbox.put(arrivals)

    def _first_demand(self) -> list[_Job] | None:
        """The jobs that first need an engine: none, for `ready`. None if the runner stops before that."""
        while jobs := self._inbox.get():
            if any(job.request and not job.given_up for job in jobs):
                break
            for job in jobs:
                job.resolve(None)
        return jobs

    def _start(self, create: Callable[[], Engine], for_requests: bool) -> None:
        try:
            with importing():
                self._engine = create()
        except Exception as error:
            log.exception("the engine did not start")
            message = f"the engine did not start: {describe(error)}"
            if for_requests:  # nobody asked whether it is ready, so it takes the place of one that did start
                self.failure = Fault(message)
            else:
                self.failure = error if isinstance(error, InputError) else RunError(message)
        self._created.set()

    def _run(self, create: Callable[[], Engine], lazy: bool) -> None:
        waiting = self._first_demand() if lazy else []
        if waiting is None:
            return
        self._start(create, for_requests=bool(waiting))
        while True:
            while not (waiting or self._flying) or not self._inbox.empty():
                if (jobs := self._inbox.get()) is None:
                    return
                waiting += jobs
            self._busy_since = time.monotonic()
            try:
                if not self.failure:
                    self._advance(waiting)
            except Exception as error:
                log.exception("the engine failed")
                self.failure = Fault(f"the Policy's engine failed: {describe(error)}")
            self._busy_since = None
            if self.failure:
                for job in (*waiting, *self._flying.values()):
                    job.resolve(self.failure)
                waiting.clear()
                self._flying.clear()

    def _advance(self, waiting: list[_Job]) -> None:
        """Drop what is given up, admit jobs in order up to one that needs the engine drained, and take a step."""
        for key in [key for key, job in self._flying.items() if job.given_up]:
            if abort_request(self._engine, key):
                del self._flying[key]
        while waiting:
            job, request = waiting[0], waiting[0].request
            needs_drain = request is None or not (job.given_up or self._can_join(job.source, request))
            if self._flying and needs_drain:
                break
            if request is None:
                self._sleep()
                job.resolve(None)
            elif not job.given_up:
                self._admit(job, request)
            waiting.pop(0)
        if self._flying:
            for key, completion in self._engine.step().items():
                self._flying.pop(key).complete(completion)

    def _admit(self, job: _Job, request: Request) -> None:
        if self._asleep:
            self._engine.wake()
            self._asleep = False
        if not self._holds(job.source, request):
            try:
                version, chunks = job.source.latest()
            except Exception as cause:  # the engine is untouched, and can go on serving others
                job.resolve(_no_weights(cause))
                return
            if version < request.min_version:
                job.resolve(Disagreement(f"version {request.min_version} of the weights was never published"))
                return
            if not version == self.version == BASE_VERSION:  # which is the same in every source
                load = self._load_in_flight if self._flying else self._load
                try:
                    with tracing.span("load weights", version=version):
                        load(version, chunks)
                except (Disagreement, Lost) as cause:  # a new replica would fare no better, but other weights may
                    self.version = _NO_VERSION
                    error = _no_weights(cause) if isinstance(cause, Lost) else cause
                    for key in list(self._flying):
                        abort_request(self._engine, key)
                        self._flying.pop(key).resolve(error)
                    job.resolve(error)
                    return
            self._loaded_from, self.version = job.source, version
        key = next(self._keys)
        self._engine.add(key, request)
        self._flying[key], job.versions[0] = job, self.version

    def _can_join(self, source: WeightSource, request: Request) -> bool:
        """The replies in flight may go on with newer weights, but never with those of another source."""
        return self._holds(source, request) or (source == self._loaded_from and isinstance(self._engine, Pausing))

    def _holds(self, source: WeightSource, request: Request) -> bool:
        return source == self._loaded_from and request.min_version <= self.version

    def _load_in_flight(self, version: int, chunks: Iterable[Chunk]) -> None:
        engine = cast(Pausing, self._engine)
        for key, drawn in engine.pause().items():
            self._flying[key].versions[drawn] = version
        self._load(version, chunks)
        engine.resume()

    def _load(self, version: int, chunks: Iterable[Chunk]) -> None:
        if not self._discarded:
            load_version(self._engine.load, chunks, version)
            return
        self._discarded = False
        restore = cast(Discarding, self._engine).restore
        if version == BASE_VERSION:
            restore(None)
        else:
            load_version(restore, chunks, version)

    def _sleep(self) -> None:
        if self._asleep or self._discarded:
            return
        if discard_weights(self._engine):
            self._discarded, self.version = True, _NO_VERSION
        else:
            self._engine.sleep()
            self._asleep = True


def _no_weights(cause: Exception) -> Fault:
    return Fault(f"the Policy could not get its weights: {describe(cause).splitlines()[0]}")
