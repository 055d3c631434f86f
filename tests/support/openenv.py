"""Toy environments on the real openenv package's server, in a thread and on loopback."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import field_validator


class Add(Action):
    amount: int
    note: str = ""

    @field_validator("note")
    @classmethod
    def _polite(cls, note):
        if note == "rude":
            raise ValueError("be polite")
        return note


class Say(Action):
    message: str


class Tally(Observation):
    count: int
    heard: str = ""


@contextmanager
def serving(action=Add, capacity=None):
    """A count starts at the seed, and reaching 10 pays 1. Yields its `url`, with what it has seen."""
    seen = SimpleNamespace(open=0, most=0, actions=[], go_on=threading.Event())

    class Counter(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()
        count = None

        def reset(self, seed=None, bonus=0):
            seen.open += self.count is None
            seen.most = max(seen.most, seen.open)
            self.count = seed + bonus
            return Tally(count=self.count, metadata={"secret": 10})

        def step(self, action):
            seen.actions.append(action.model_dump(exclude_defaults=True))
            heard = getattr(action, "message", None) or getattr(action, "note", "")
            if heard == "crash":
                raise RuntimeError("the counter broke")
            if heard == "hang":
                seen.go_on.wait(60)
            self.count += getattr(action, "amount", 1)
            done = self.count == 10 or heard == "quit"
            said = {"success": True} if heard == "quit" else {}  # as OpenEnv's own say of an action that ran
            return Tally(count=self.count, heard=heard, done=done, reward=self.count == 10 or None, metadata=said)

        def close(self):
            seen.open -= self.count is not None

    # Unlike create_app, this never mounts the web interface.
    app = create_fastapi_app(Counter, action, Tally, max_concurrent_envs=capacity)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        seen.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.005)
        try:
            yield seen
        finally:
            seen.go_on.set()
            server.should_exit = True
            thread.join(10)
