"""Turns server addresses into machines."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollmesh.envs.waa.settings import Settings
from rollmesh.errors import InputError
from rollmesh.web.addresses import host_of, name_of, parse_url


def distinct(settings: Settings) -> list[Settings]:
    """A pool's desktops, without those that are only another spelling of an earlier one."""
    desktops: dict[tuple[str, ...], Settings] = {}
    for one in settings.each_machine():
        desktops.setdefault(tuple(name_of(parse_url(url)) for url in (*one.server_url, *one.evaluate_url)), one)
    return list(desktops.values())


def as_machines(desktops: Sequence[Settings]) -> list[dict[str, Any]]:
    if any(len(one.server_url) > 1 for one in desktops):
        raise InputError("a machine has one server_url: give each its own, or list the addresses and drop `machines`")
    servers = [parse_url(one.server_url[0]) for one in desktops]
    evaluators = [parse_url(url) for one in desktops for url in one.evaluate_url]
    for key, urls in (("server_url", servers), ("evaluate_url", evaluators)):
        for name, count in Counter(map(name_of, urls)).items():
            if count > 1:
                raise InputError(f"{count} machines have the {key} {name}, which serves one desktop")
    on_host = Counter(map(host_of, servers))
    machines = []
    for one, server in zip(desktops, servers, strict=True):
        # Desktops on one host cannot all fall back to its evaluate port: one would be scored for another's work.
        evaluator = one.evaluate_url or (one.server_url if on_host[host_of(server)] > 1 else None)
        config = {"server_url": one.server_url[0], "evaluate_url": evaluator[0] if evaluator else None}
        machines.append({"name": name_of(server), "settle": one.settle, "restore": one.restore, "config": config})
    return machines
