import asyncio

import pytest

from rollmesh.errors import Fault, SampleTimeout
from rollmesh.rollout.patient_sampler import PatientSampler


class Failing:
    def __init__(self, *faults):
        self.faults, self.calls = list(faults), 0

    async def sample(self, request, affinity):
        self.calls += 1
        await asyncio.sleep(0)
        if self.faults:
            raise self.faults.pop(0)
        return "reply"


async def test_a_request_that_a_replica_lost_is_sent_once_more():
    assert await PatientSampler(Failing(Fault("died"))).sample(None) == "reply"
    with pytest.raises(Fault, match="again"):
        await PatientSampler(Failing(Fault("died"), Fault("died again"))).sample(None)
    with pytest.raises(SampleTimeout):
        await PatientSampler(Failing(SampleTimeout())).sample(None)


async def test_while_it_is_held_nothing_is_sent_and_no_failure_counts():
    sampler = PatientSampler(inner := Failing(SampleTimeout(), Fault("died")))
    asking = asyncio.create_task(sampler.sample(None))
    await asyncio.sleep(0)
    sampler.hold(True)
    await asyncio.sleep(0.05)
    assert inner.calls == 1 and not asking.done()
    sampler.hold(False)
    assert await asking == "reply"


async def test_a_request_that_waits_for_a_lost_replica_goes_to_the_others():
    class Gone:
        async def sample(self, request, affinity):
            await asyncio.Event().wait()

    asking = asyncio.create_task((sampler := PatientSampler(Gone())).sample(None))
    await asyncio.sleep(0)
    sampler.switch(Failing())
    assert await asking == "reply"
