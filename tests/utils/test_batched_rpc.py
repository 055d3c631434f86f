"""Calls that are ready together travel as one, and each is answered by itself."""

import asyncio

import pytest

from rollmesh.errors import EnvFault, InputError, SessionLost
from rollmesh.utils.batched_rpc import MOST_CALLS, BatchedRpc, answer
from rollmesh.utils.redaction import describe


def lost(error):
    return SessionLost(describe(error))


class Line:
    """A batched RPC to a callee that doubles numbers, raises errors and waits for events."""

    def __init__(self):
        self.batches = []
        self.call = BatchedRpc(self._send, lost).call

    def _send(self, calls):
        self.batches.append(calls)
        return answer(calls, self._handle)

    async def _handle(self, call):
        if isinstance(call, Exception):
            raise call
        return await call.wait() if isinstance(call, asyncio.Event) else 2 * call


async def outcomes(call, *calls):
    results = await asyncio.gather(*map(call, calls), return_exceptions=True)
    return [repr(result) if isinstance(result, Exception) else result for result in results]


async def test_calls_that_are_ready_together_travel_as_one():
    line = Line()
    assert (await outcomes(line.call, 1, 2, 3), await line.call(4)) == ([2, 4, 6], 8)
    assert line.batches == [[1, 2, 3], [4]]


async def test_only_a_call_that_is_not_alone_waits_for_company(monkeypatch):
    monkeypatch.setattr("rollmesh.utils.batched_rpc.GATHER_SECONDS", 3600)
    line, event = Line(), asyncio.Event()
    calls = []
    for call in (event, 1, 2):
        calls.append(asyncio.create_task(line.call(call)))
        await asyncio.sleep(0.01)
    event.set()
    assert (await asyncio.wait_for(calls[0], 30), line.batches) == (True, [[event]])


async def test_a_crowd_travels_in_several_trips_and_in_order():
    line, calls = Line(), list(range(2 * MOST_CALLS + 1))
    assert await outcomes(line.call, *calls) == [2 * call for call in calls]
    assert line.batches == [calls[:MOST_CALLS], calls[MOST_CALLS:-1], calls[-1:]]


async def test_each_call_of_a_trip_has_its_own_limit():
    line, event = Line(), asyncio.Event()
    hasty, *patient = (asyncio.create_task(line.call(event, limit)) for limit in (0.01, 600, None))
    with pytest.raises(TimeoutError):
        await hasty
    event.set()
    assert (await asyncio.gather(*patient), len(line.batches)) == ([True, True], 1)


async def test_a_slow_call_holds_neither_its_batch_nor_the_next():
    line, event = Line(), asyncio.Event()
    slow, quick = asyncio.create_task(line.call(event)), asyncio.create_task(line.call(1))
    async with asyncio.timeout(30):
        assert (await quick, await line.call(2), slow.done()) == (2, 4, False)
    event.set()
    assert (await slow, line.batches) == (True, [[event, 1], [2]])


async def test_an_error_goes_to_its_own_caller_alone():
    results = await outcomes(Line().call, EnvFault("down"), 1, InputError("bad"))
    assert results == ["EnvFault('down')", 2, "InputError('bad')"]


async def test_a_bug_in_the_callee_leaves_no_caller_waiting():
    assert await outcomes(Line().call, KeyError("bug")) == ["SessionLost(\"KeyError: 'bug'\")"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ConnectionResetError("cut"), "ConnectionResetError: cut"),
        (None, "ConnectionError: the answers ended early"),
        (asyncio.CancelledError(), "ConnectionError: the answers ended early"),
    ],
)
async def test_a_lost_connection_fails_only_the_unanswered_calls(error, cause):
    async def send(calls):
        yield [(0, "answered")]
        if error:
            raise error

    rpc = BatchedRpc(send, lost)
    assert await outcomes(rpc.call, 1, 2) == ["answered", f"SessionLost('{cause}')"]
    assert await rpc.call(3) == "answered"


async def test_callers_that_give_up_disturb_nobody():
    line, event = Line(), asyncio.Event()
    early, late, patient = (asyncio.create_task(line.call(call)) for call in (1, event, event))
    await asyncio.sleep(0)
    early.cancel()
    await line.call(2)
    late.cancel()
    event.set()
    assert (await patient, line.batches) == (True, [[event, event, 2]])
