import dataclasses
import json

from rollmesh import types
from rollmesh.replies.reader import THINK, Reader, Reply
from rollmesh.store.log_entries import EntryReader, to_line

PICTURE = types.Image("abc", (4, 3), b"png")
EARLIER = types.Observation("before", (PICTURE,), role="system")
SEEN = types.Observation("\ud800 <image>", (PICTURE,), "state", "tool", earlier=(EARLIER,))
OUTCOME = types.Outcome(SEEN, 0.1, True, True, False, {"a": [1, None]}, -0.5, {"part": 1 / 3}, 0.25)
TOOLS = [{"name": "look"}]


def full_episode():
    (reply := Reply("go")).reader = Reader("llama", "example", THINK, True)
    forced = types.Forced((3, 9, 4), (0, 2))
    return types.Episode(
        types.ResetResult(SEEN, "system", TOOLS, "I", True, "vm", 1.5, True, True, "first"),
        (types.Call(0, 1, (1, 2), (3, 4), (-0.1, -1e-30), 7, 0.7, True, (PICTURE,), forced, ((1, 8),)),),
        (types.Turn(reply, OUTCOME, types.Asked(0, (SEEN,), TOOLS)),),
        types.Stop.TIME_LIMIT,
        OUTCOME,
        (types.Span("waiting", 1e9 + 0.123456789, 2.0),),
        "weights",
    )


def test_every_field_of_an_episode_comes_back():
    episode, images = full_episode(), set()
    line = to_line("key", types.GroupEnd((1, episode), 2), images)
    end = EntryReader({image.digest: image.png for image in images}.get).entry(json.loads(line))
    assert end == types.GroupEnd((1, episode), 2)
    assert dataclasses.astuple(end.members[1]) == dataclasses.astuple(episode)
    assert end.members[1].turns[0].reply.reader == episode.turns[0].reply.reader


def test_that_episode_leaves_no_field_at_its_default():
    episode = full_episode()
    for value in episode, episode.opening, episode.calls[0], episode.turns[0], OUTCOME, SEEN:
        unset = {field.name for field in dataclasses.fields(value) if getattr(value, field.name) == field.default}
        assert unset <= {"request"}
