"""What the deployments and their clients share."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import ray
from ray.serve._private import replica

from rollmesh.relay import Answers

DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 100_000,  # Serve's default of 5 would throttle the engine
    "graceful_shutdown_wait_loop_s": 0.05,
    "graceful_shutdown_timeout_s": 2,
    "health_check_period_s": 2,
    "health_check_timeout_s": 30,
    "logging_config": {"enable_access_log": False},
}


def keep_replica_on_loopback() -> None:
    """Serve opens a gRPC port on all interfaces in each replica, just after its constructor, with no option for it.

    On a cluster that is itself on loopback, that port stays there too.
    """
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _address: add_port(server, "127.0.0.1:0")


def streaming(handle: Any, alone: Any = None) -> Callable[[list[Any]], AsyncIterator[Answers]]:
    """A relay's way to a deployment's `handle` method; and to the method `alone`, if any, for a single call."""
    stream = handle.options(method_name="handle", stream=True).remote

    async def reply(call: Any) -> AsyncIterator[Answers]:
        yield await alone.remote(call)

    return lambda calls: reply(calls[0]) if alone is not None and len(calls) == 1 else stream(calls)
