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
    for desktop in settings.each_machine():
        desktops.setdefault(
            tuple(name_of(parse_url(url)) for url in (*desktop.server_url, *desktop.evaluate_url)), desktop
        )
    return list(desktops.values())


def as_machines(desktops: Sequence[Settings]) -> list[dict[str, Any]]:
    if any(len(desktop.server_url) > 1 for desktop in desktops):
        raise InputError("a machine has one server_url: give each its own, or list the addresses and drop `machines`")
    servers = [parse_url(desktop.server_url[0]) for desktop in desktops]
    evaluators = [parse_url(url) for desktop in desktops for url in desktop.evaluate_url]
    for key, urls in (("server_url", servers), ("evaluate_url", evaluators)):
        for name, count in Counter(map(name_of, urls)).items():
            if count > 1:
                raise InputError(f"{count} machines have the {key} {name}, which serves one desktop")
    on_host = Counter(map(host_of, servers))
    machines = []
    for desktop, server in zip(desktops, servers, strict=True):
        # Desktops on one host cannot all fall back to its evaluate port: one would be scored for another's work.
        evaluator = desktop.evaluate_url or (desktop.server_url if on_host[host_of(server)] > 1 else None)
        config = {"server_url": desktop.server_url[0], "evaluate_url": evaluator[0] if evaluator else None}
        machines.append(
            {"name": name_of(server), "settle": desktop.settle, "restore": desktop.restore, "config": config}
        )
    return machines
