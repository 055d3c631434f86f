import asyncio
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.errors import Fault
from rollmesh.serve import continuations
from rollmesh.serve.continuations import SHORT, Conversations, Shortening
from rollmesh.types import Image, Request, Thread

PICTURES = [Image(str(number), (1, 1), bytes([number]) * 10_000) for number in range(15)]


class Wire:
    """A replica that answers each request with itself."""

    def __init__(self):
        self.kept, self.bytes, self.loses = Conversations(), 0, None
        self.sample = Shortening(self.send).sample

    async def send(self, call):
        self.bytes += len(data := pickle.dumps(call))
        if self.loses == "request":
            raise Fault
        whole = self.kept.whole(pickle.loads(data))
        if self.loses == "answer":
            raise Fault
        return whole


def request(thread, ids, images=()):
    return Request((7,) * SHORT + tuple(ids), 5, 1.0, 0, images=tuple(images), thread=thread)


trouble = st.sampled_from([None, None, "request", "answer", "restart"])
turns = st.tuples(st.integers(0, 1), st.lists(st.integers(0, 1)), st.lists(st.sampled_from(PICTURES[:3])), trouble)


@given(st.lists(turns, max_size=12))
def test_a_request_arrives_whole_whatever_was_lost_before(turns):
    async def play():
        wire, threads = Wire(), [Thread(), Thread()]
        for number, ids, images, wire.loses in turns:
            sent = request(threads[number], ids, images)
            if wire.loses == "restart":
                wire.kept = Conversations()
            if wire.loses in ("request", "answer"):
                with pytest.raises(Fault):
                    await wire.sample(sent)
            else:
                assert await wire.sample(sent) == sent

    asyncio.run(play())


async def test_each_token_and_picture_is_sent_once():
    wire, thread = Wire(), Thread()
    for turn in range(1, 16):
        await wire.sample(request(thread, range(1000, 1000 + 1000 * turn), PICTURES[max(turn - 5, 0) : turn]))
    assert wire.bytes < 1.1 * 15 * (10_000 + 3 * 1000)


async def test_a_replica_keeps_only_conversations_that_go_on(monkeypatch):
    wire, lasting = Wire(), request(Thread(), [])
    for _ in range(5):
        await wire.sample(replace(lasting, thread=Thread()))
    await wire.sample(lasting)
    assert len(wire.kept) == 1
    monkeypatch.setattr(continuations, "IDLE_SECONDS", -1)
    await wire.sample(other := replace(lasting, thread=Thread()))
    assert len(wire.kept) == 1 and await wire.sample(lasting) == other
