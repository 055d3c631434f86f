"""The learner trains on exactly the tokens that were sampled, in the context that they were sampled in."""

import pytest

from rollmesh.algorithms import to_samples
from rollmesh.types import Stop
from tests.support.models import CHATML, make_tokenizer
from tests.support.rig import Rig, configure

TOKENIZER = make_tokenizer()
END = 1
STRIPS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
TRIMS = CHATML.replace("m.content", "m.content | trim")
TRIMS_END = CHATML.replace("m.content", "m.content.rstrip()")


def ids(text):
    return tuple(TOKENIZER.encode(text).ids)


def spelled(text):
    """A token for each character: a split that the tokenizer itself would not choose."""
    return tuple(token for character in text for token in ids(character))


def user(text):
    return ids(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


async def three_turns(replies, template=CHATML, *overrides):
    """The episode, and the context of each call, checked against what the sampler got."""
    model = {"tokenizer": TOKENIZER.to_str(), "template": template, "stop_ids": (END,)}
    rig = Rig(configure("tasks.walk.config.sights=[A, B, C, D]", *overrides), model)
    rig.replies = replies
    group = await rig.group()
    samples = to_samples([group], [True], version=0)
    contexts = [request.prompt for request in rig.seen("generate")]
    assert list(group.episodes[0].contexts()) == contexts
    assert [(sample.context, sample.sampled) for sample in samples] == list(zip(contexts, replies, strict=True))
    return group.episodes[0], contexts


@pytest.mark.parametrize("template", [CHATML, TRIMS, STRIPS_THINKING], ids=["plain", "trims", "strips"])
@pytest.mark.parametrize(("prefix", "reply"), [("", "Escape"), ("I go", " north")])
async def test_a_non_canonical_split_is_spliced_back_at_every_turn(template, prefix, reply):
    sampled = (*spelled(reply), END)
    assert spelled(reply) != ids(reply)
    episode, contexts = await three_turns([sampled] * 3, template, f"tasks.walk.reply_prefix={prefix}")

    one = user("A") + ids(prefix)
    two = one + sampled + ids("\n") + user("B") + ids(prefix)
    assert contexts == [one, two, two + sampled + ids("\n") + user("C") + ids(prefix)]
    assert [call.shared for call in episode.calls] == [0, len(one + sampled), len(two + sampled)]
    assert [turn.reply for turn in episode.turns] == [prefix + reply] * 3


@pytest.mark.parametrize(
    "reply",
    [ids("é")[:1], ids("<|im_start|>"), spelled("<|im_end|>"), ids("\ufdd1"), ids(" ") + spelled("go "), ()],
    ids=["half a character", "special", "spelled special", "noncharacter", "padded", "empty"],
)
async def test_an_odd_reply_stays_as_it_was_sampled(reply):
    _, contexts = await three_turns([(*reply, END)] * 3)
    assert contexts[1] == user("A") + reply + ids("<|im_end|>\n") + user("B")


async def test_a_cut_reply_is_closed_by_the_template():
    episode, contexts = await three_turns([spelled("Escape")] * 3)
    assert contexts[1] == user("A") + spelled("Escape") + ids("<|im_end|>\n") + user("B")
    assert [call.cut for call in episode.calls] == [True] * 3


async def test_a_template_that_strips_thinking_starts_a_branch():
    replies = [(*spelled(text), END) for text in ("<think>hm</think>Light", "Escape", "<think>so</think>I")]
    episode, contexts = await three_turns(replies, STRIPS_THINKING)

    two = user("A") + ids("Light<|im_end|>\n") + user("B")
    assert contexts == [user("A"), two, two + replies[1] + ids("\n") + user("C")]
    assert [call.shared for call in episode.calls] == [0, len(user("A")), len(two + replies[1])]


@pytest.mark.parametrize(
    ("template", "reply", "kept"),
    [(TRIMS, " Escape \n", "Escape"), (TRIMS, "\nEscape", "Escape"), (TRIMS, "  ", ""), (TRIMS_END, " go ", " go")],
)
async def test_a_template_that_trims_has_the_last_word_on_history(template, reply, kept):
    episode, contexts = await three_turns([(*spelled(reply), END)] * 3, template)
    assert TOKENIZER.decode(contexts[1], False) == TOKENIZER.decode(
        user("A") + ids(f"{kept}<|im_end|>\n") + user("B"), False
    )
    assert episode.turns[0].reply == reply


# With a token a byte, "user: start<|end|>assistant: " is 23 tokens, and a turn adds "go<|end|>" and 24 more.
@pytest.mark.parametrize(
    ("limit", "room", "stop", "reward"),
    [
        (22, [], Stop.CONTEXT_LIMIT, 0.5),
        (23, [], Stop.CONTEXT_LIMIT, 0.5),
        (24, [1], Stop.CONTEXT_LIMIT, 1.5),
        (49, [26], Stop.CONTEXT_LIMIT, 1.5),
        (50, [27], Stop.CONTEXT_LIMIT, 1.5),
        (51, [28, 1], Stop.DONE, 2.5),
    ],
)
async def test_the_context_limit_is_exact_and_keeps_the_reward(limit, room, stop, reward):
    rig = Rig(configure(f"model.max_context={limit}"))
    episode = await rig.episode()
    assert [request.max_tokens for request in rig.seen("generate")] == room
    assert (episode.stop, episode.reward, len(rig.seen("finish"))) == (stop, reward, 1)


@pytest.mark.parametrize(
    ("place", "stop", "reward"), [(0, Stop.CONTEXT_LIMIT, 0.5), (1, Stop.CONTEXT_LIMIT, 1.5), (2, Stop.DONE, 2.5)]
)
async def test_a_huge_observation_is_no_fault(place, stop, reward):
    config = configure("model.max_context=100", "tasks.walk.config.sights=[a, b, c]")
    config.tasks["walk"].config["sights"][place] = "x" * 20_000
    group = await Rig(config).group()
    assert [(episode.stop, episode.reward) for episode in group.episodes] == [(stop, reward)]
    assert group.faults == ()
