"""Each test fails when uvicorn stops calling a method that is overridden, or changes what that one relies on."""

import asyncio
import signal

import httpx
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from rollmesh.web.server import Access, serving, url_of


async def test_an_idle_server_stops_without_polling_or_sleeping_and_frees_its_port(monkeypatch):
    sleep, sleeps = asyncio.sleep, []
    monkeypatch.setattr(uvicorn.server.asyncio, "sleep", lambda seconds: sleeps.append(seconds) or sleep(seconds))
    listener = Access().listen(0)
    async with serving(PlainTextResponse("hello"), listener) as running:
        await sleep(0.05)
    assert running.done() and not sleeps
    assert listener.fileno() == -1


async def test_a_server_dates_its_replies_and_leaves_the_signals_alone():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    listener = Access().listen(0)
    async with serving(PlainTextResponse("hello"), listener), httpx.AsyncClient(trust_env=False) as client:
        reply = await client.get(url_of(listener))
        assert reply.text == "hello" and "date" in reply.headers
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


async def test_a_request_that_is_under_way_is_answered_before_the_server_stops():
    arrived, answered = asyncio.Event(), asyncio.Event()

    async def slow(scope, receive, send):
        arrived.set()
        await asyncio.sleep(0.2)
        await PlainTextResponse("late")(scope, receive, send)
        answered.set()

    url = url_of(listener := Access().listen(0))
    async with httpx.AsyncClient(trust_env=False) as client:
        async with serving(slow, listener):
            asking = asyncio.create_task(client.get(url))
            await arrived.wait()
        assert answered.is_set() and (await asking).text == "late"
        with pytest.raises(httpx.TransportError):
            await client.get(url)
