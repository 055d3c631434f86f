from rollmesh.store.episodes import episode_records
from rollmesh.types import Call, Episode, Group, GroupSpec, Observation, Opening, Stop


def test_a_group_that_is_not_trained_on_is_stored_without_advantages():
    episode = Episode(Opening(Observation("go")), (Call(None, 0, (1,), (2,), (-0.5,), 0, 1.0),), (), Stop.DONE)
    group = Group(GroupSpec("maze", 0, 0, 1, 4, 1.0), (episode,))
    records = episode_records(1, [group, group], [None, [[0.25]]])
    assert [record["calls"][0]["advantage"] for record in records] == [None, 0.25]
