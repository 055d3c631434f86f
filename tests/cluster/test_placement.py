import pytest

from rollmesh.actors.common import on_node
from rollmesh.cluster import placement
from rollmesh.config import load_config
from rollmesh.config.schema import Placement
from rollmesh.errors import InputError

NODES = [
    {"Alive": True, "Labels": {}, "Resources": {"CPU": 64}},
    {"Alive": True, "Labels": {"role": "envs"}, "Resources": {"CPU": 8, "docker": 1}},
    {"Alive": False, "Labels": {"role": "envs"}, "Resources": {"CPU": 8, "docker": 1}},
]


@pytest.mark.parametrize(
    ("asked", "groups", "room"),
    [
        ("{labels: {role: envs}, replicas: 9}", [], None),
        ("{labels: {role: envs}, resources: {CPU: 4}, replicas: 2}", [], None),
        ("{labels: {role: envs}, resources: {CPU: 4}, replicas: 3}", [], 2),
        ("{labels: {role: env}}", [], 0),
        ("{resources: {docker: 1}, replicas: 2}", [({"CPU": 8}, 4), ({"docker": 1}, 0)], 1),
        ("{resources: {docker: 1}, replicas: 2}", [({"docker": 1}, 4)], None),
    ],
)
def test_a_placement_that_no_node_could_take_is_refused(monkeypatch, asked, groups, room):
    monkeypatch.setattr(placement.ray_compat, "nodes", lambda: NODES)
    monkeypatch.setattr(placement.ray_compat, "autoscaler_groups", lambda: groups)
    tasks = load_config([], [f"tasks.maze.placement={asked}"]).tasks
    if room is None:
        placement.check_placements(tasks)
    else:
        with pytest.raises(InputError, match=rf"tasks\.maze\.placement .* room for {room}:"):
            placement.check_placements(tasks)


def test_collectors_go_round_the_living_nodes_that_fit_or_else_stay_here(monkeypatch):
    nodes = [node | {"NodeID": f"{number:056x}"} for number, node in enumerate([*NODES, NODES[1]], 1)]
    monkeypatch.setattr(placement.ray_compat, "nodes", lambda: nodes)
    monkeypatch.setattr(placement, "this_node", lambda: "here")
    fits, does_not = (Placement(resources={name: 1}) for name in ("docker", "GPU"))
    chosen = [placement.collector_options(fits, index)["scheduling_strategy"] for index in range(3)]
    assert [int(one.node_id, 16) for one in chosen] == [2, 4, 2] and all(one.soft for one in chosen)
    assert placement.collector_options(does_not, 0) == placement.collector_options(None, 1) == on_node("here")
