from rollmesh.store.episodes import episode_records
from rollmesh.store.files import read_lines
from rollmesh.types import Call, Episode, Group, GroupSpec, Observation, ResetResult, Stop
from tests.support import scored
from tests.support.components import PICTURES, few_shot_run


def test_a_group_that_is_not_trained_on_is_stored_without_advantages():
    episode = Episode(ResetResult(Observation("go")), (Call(None, 0, (1,), (2,), (-0.5,), 0, 1.0),), (), Stop.DONE)
    group = Group(GroupSpec("maze", 0, 0, 1, 4, 1.0), (episode,))
    records = episode_records(1, [group, group], [None, [[0.25]]])
    assert [record["calls"][0]["advantage"] for record in records] == [None, 0.25]


def test_components_and_earlier_messages_are_stored_with_their_images(tmp_path):
    few_shot_run(tmp_path)
    record, _ = read_lines(tmp_path / "episodes/train-000001.jsonl")
    assert (record["format"], record["observation"], record["components"]["calls"]) == (1, "And this?", 2.5)
    assert record["earlier"] == [
        {"role": "user", "content": "Which colour?", "images": [PICTURES[0].digest]},
        {"role": "assistant", "content": "Crimson.", "images": []},
    ]
    assert [turn["components"] for turn in record["turns"]] == [{"calls": 2}, {"calls": 0.5}]
    assert (record["turns"][0]["earlier"][0]["role"], record["final"]["components"]["exact"]) == ("tool", 1)
    stored = {path.stem: path.read_bytes() for path in (tmp_path / "images").iterdir()}
    assert stored == {picture.digest: picture.png for picture in PICTURES}


def test_an_episode_without_them_has_neither_key():
    (record,) = episode_records(1, [scored.group(scored.episode([1], final=2))], None)
    assert not {"components", "earlier"} & {*record, *record["turns"][0], *record["final"]}
