"""Left truncation."""

import PIL.Image
import pytest

from rollmesh import Observation, Outcome
from rollmesh.rollout.chat import ContextFull
from rollmesh.rollout.history import complete_truncating
from rollmesh.rollout.openai_chat import OpenAIChat
from rollmesh.rollout.render import Message
from rollmesh.types import Stop
from tests.support.rig import Rig, configure

SIGHTS = [letter * 30 for letter in "ABCDEFGH"]


def walk(context, *overrides):
    settings = f"tasks.walk.config.sights=[{','.join(SIGHTS)}]", "tasks.walk.system_prompt=Walk."
    return Rig(configure(*settings, f"model.max_context={context}", *overrides))


def prompts(rig):
    return [rig.renderer.decode(request.prompt, ()) for request in rig.seen("generate")]


async def test_the_oldest_whole_turns_make_room_for_a_full_reply():
    rig = walk(200, "tasks.walk.truncation=left")
    episode = await rig.episode()
    shown = ["".join(sight[0] for sight in SIGHTS if sight in prompt) for prompt in prompts(rig)]
    assert (episode.stop, shown) == (Stop.DONE, ["A", "AB", "ABC", "ACD", "ADE", "AEF", "AFG"])
    assert prompts(rig)[-1] == prompts(rig)[2].replace("B", "F").replace("C", "G")
    assert {request.max_tokens for request in rig.seen("generate")} == {32}
    assert list(episode.contexts()) == [request.prompt for request in rig.seen("generate")]


@pytest.mark.parametrize(("context", "truncation"), [(200, "null"), (200, "none"), (80, "left")])
async def test_the_context_ends_an_episode_without_truncation_or_when_one_turn_is_too_much(context, truncation):
    assert (await walk(context, f"tasks.walk.truncation={truncation}").episode()).stop is Stop.CONTEXT_LIMIT


@pytest.mark.parametrize(("truncation", "stop"), [("null", Stop.TURN_LIMIT), ("none", Stop.CONTEXT_LIMIT)])
async def test_the_agent_layer_truncates_unless_told_not_to(truncation, stop):
    rig = Rig(configure(f"tasks.walk={{env: tetris, truncation: {truncation}}}", "model.max_context=1000"))
    assert (await rig.episode()).stop is stop


async def test_an_image_leaves_with_its_turn():
    async def picture():
        width = len(rig.seen("step"))
        return Outcome(Observation("." * 30, [PIL.Image.new("RGB", (width, 1))]))

    rig = walk(200, "tasks.walk.truncation=left", "tasks.walk.max_turns=5").trouble("step", picture)
    episode = await rig.episode()
    assert [[image.size[0] for image in call.images] for call in episode.calls] == [[], [1], [1, 2], [2, 3], [3, 4]]
    assert prompts(rig)[-1].count("<|image|>") == 2


async def test_a_server_is_asked_again_with_less():
    class Server:
        near_context_limit = OpenAIChat.near_context_limit

        async def complete(self, messages, prefix, tools):
            if len(messages) > 3:
                raise ContextFull
            return Message("assistant", "".join(message.content for message in messages))

    messages = [Message("assistant" if text in "BDF" else "user", text) for text in "ABCDEFG"]
    assert (await complete_truncating(Server(), messages, 1, "", None)).content == "AFG"
