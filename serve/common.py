"""What the deployments and their clients share."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import ray

from rollmesh.actors import ray_compat
from rollmesh.utils.batched_rpc import Answers

DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 100_000,  # Serve's default of 5 would throttle the engine
    "graceful_shutdown_wait_loop_s": 0.05,
    "graceful_shutdown_timeout_s": 2,
    "health_check_period_s": 2,
    "health_check_timeout_s": 30,
    "logging_config": {"enable_access_log": False},
}

# All code on these paths is asynchronous, so Serve's hops between threads would only add to every call.
_ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
ACTOR_OPTIONS: dict[str, Any] = {"runtime_env": {"env_vars": _ONE_LOOP}}
"""For the replicas, and for the actor that calls them."""


class Batched:
    """A deployment that answers a `BatchedRpc`."""

    def handle(self, calls: list[Any]) -> AsyncIterator[Answers]:
        raise NotImplementedError

    async def handle_one(self, call: Any) -> Answers:
        """For a call that travels alone: a plain reply costs far less than a stream."""
        (answers,) = [answers async for answers in self.handle([call])]
        return answers


def keep_replica_on_loopback() -> None:
    """For a deployment's constructor. On a cluster that is itself on loopback, the replica's port stays there too."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        ray_compat.bind_replica_to_loopback()


def streaming(handle: Any) -> Callable[[list[Any]], AsyncIterator[Answers]]:
    """A `BatchedRpc`'s way to a `Batched` deployment."""
    alone = handle.options(method_name="handle_one")
    stream = handle.options(method_name="handle", stream=True).remote

    async def reply(call: Any) -> AsyncIterator[Answers]:
        yield await alone.remote(call)

    return lambda calls: reply(calls[0]) if len(calls) == 1 else stream(calls)
