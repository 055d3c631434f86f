"""Keeps episodes under way, and their machines' work, through the loss of what samples for them."""

import asyncio
import logging

from rollmesh.errors import Fault, SampleTimeout
from rollmesh.rollout.chat import Sampler
from rollmesh.types import Completion, Request

log = logging.getLogger(__name__)


class PatientSampler:
    """A `Sampler`. A request that fails is sent once more; and while it is held, all wait, and no failure counts."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._free = asyncio.Event()
        self._free.set()

    def hold(self, held: bool) -> None:
        (self._free.clear if held else self._free.set)()

    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        resent = False
        while True:
            await self._free.wait()
            try:
                return await self._sampler.sample(request, affinity)
            except Fault as fault:
                if self._free.is_set():
                    if resent or isinstance(fault, SampleTimeout):
                        raise
                    resent = True
                log.warning("a request is sent again: %s", fault)
