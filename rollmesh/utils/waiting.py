"""Waits that end when what they depend on does, and that say what they are for."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
REMIND_SECONDS = 30


async def unless_failed(work: Awaitable[T], *failures: asyncio.Future[Exception]) -> T:
    """Do the work. If one of the `failures` comes first, cancel the work and raise that one's result."""
    working: asyncio.Future[Any] = asyncio.ensure_future(work)
    try:
        if not any(failure.done() for failure in failures):
            await asyncio.wait([working, *failures], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise next(failure for failure in failures if failure.done()).result()
    finally:
        working.cancel()


async def all_or_error(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error cancels the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@contextmanager
def reminding(say: Callable[[str], None], awaited: Callable[[], str]) -> Iterator[None]:
    """Say from time to time what the enclosed work is waiting for."""

    async def remind() -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(REMIND_SECONDS)
            say(f"waiting for {awaited()} ({time.monotonic() - began:.0f} s)")

    reminders = asyncio.create_task(remind())
    try:
        yield
    finally:
        reminders.cancel()
