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
        self._sent: set[asyncio.Timeout] = set()
        self._free = asyncio.Event()
        self._free.set()

    def hold(self, held: bool) -> None:
        (self._free.clear if held else self._free.set)()

    def switch(self, sampler: Sampler) -> None:
        """Requests that the earlier one has not answered go to this one."""
        self._sampler = sampler
        while self._sent:
            self._sent.pop().reschedule(0)

    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        resent = False
        while True:
            await self._free.wait()
            try:
                async with asyncio.timeout(None) as until_switch:
                    self._sent.add(until_switch)
                    return await self._sampler.sample(request, affinity)
            except TimeoutError:
                if not until_switch.expired():
                    raise
            except Fault as fault:
                if self._free.is_set():
                    if resent or isinstance(fault, SampleTimeout):
                        raise
                    resent = True
                log.warning("a request is sent again: %s", fault)
            finally:
                self._sent.discard(until_switch)
