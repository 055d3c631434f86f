"""Episodes against an OpenAI-compatible server, from the start-up checks on."""

import asyncio
import base64
import io
import time

import PIL.Image
import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import InputError
from rollmesh.rollout import openai_client as client
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.types import Stop
from rollmesh.utils.console import Console
from tests.support.agents import named, say, with_client
from tests.support.chat_server import chat_server, completion, failure
from tests.support.local import LocalSessions

TOOL = {"name": "look", "parameters": {"type": "object"}}
OVERFLOW = failure(400, "This model's maximum context length is 64 tokens. However, your prompt contains 70")


class Workshop(Env):
    """Has a tool, whose answers are observations."""

    def tools(self):
        return [TOOL]

    async def reset(self, seed):
        return Observation("Find it.")

    async def step(self, reply):
        return Outcome(Observation("A box.", role="tool"))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.001, 0.001))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with chat_server() as server:
        yield server


def meet(server, *overrides, env="tests.support.plugins:Parity"):
    settings = [f"engine.url={server.url}", f"tasks.a={{env: '{env}', max_turns: 2}}", "eval.episodes=1"]
    config = load_config([], [*settings, "faults.retries=0", *overrides], training=False)
    found = run_preflight(config, False, Console(output := io.StringIO()))
    return found.applied_to(config), found, output


def play(server, answer, *overrides, **options):
    """The group of the first item. The server turns to `answer` once the start-up checks are done."""
    config, found, _ = meet(server, *overrides, **options)
    server.answer, server.requests[:] = answer or server.answer, []
    collection = Collection(config.tasks, LocalSessions(config.tasks), found.server, Renderer(found.model), 0)

    async def collect():
        try:
            return await collection.collect(found.schedule.evaluation(), -1)
        finally:
            await found.server.close()

    return asyncio.run(collect())[0]


def replies(group):
    return [turn.reply for turn in group.episodes[0].turns]


def in_turn(*answers):
    left = list(answers)
    return lambda body: left.pop(0) if left[1:] else left[0]


@pytest.mark.parametrize("said", [" north", "I go north"], ids=["continued", "echoed"])
def test_a_prefix_is_prefilled_and_the_history_holds_whole_replies(server, said):
    settings = "tasks.a={reply_prefix: I go, reply_suffix: ., system_prompt: Walk, max_tokens: 3}"
    group = play(server, in_turn(completion(said, "length")), settings)
    assert replies(group) == ["I go north."] * 2 and group.episodes[0].calls[0].cut
    last = server.requests[-1]
    assert [(one["role"], one["content"]) for one in last["messages"]] == [
        ("system", "Walk"),
        ("user", f"Say something about {group.spec.item}."),
        ("assistant", "I go north."),
        ("user", "Go on."),
        ("assistant", "I go"),
    ]
    expected = {"model": "only", "max_tokens": 3, "temperature": 0, "continue_final_message": True}
    assert last.items() >= {**expected, "add_generation_prompt": False}.items()


def test_the_episodes_of_an_item_have_seeds_of_their_own(server):
    play(server, None, "eval={n: 3, temperature: 0.5}")
    assert len({body["seed"] for body in server.requests}) == 6
    assert {body["temperature"] for body in server.requests} == {0.5}


def test_a_strict_server_is_asked_in_its_own_dialect(server):
    def strict(body):
        unknown = body.keys() - {"model", "messages", "temperature", "max_completion_tokens"}
        return failure(400, f"Unrecognized request argument: {min(unknown)}") if unknown else completion("I go east")

    server.answer = strict
    assert "cannot continue a reply" in meet(server, "tasks.a.reply_prefix=I go")[2].getvalue()
    assert replies(play(server, None, "tasks.a.reply_prefix=I go")) == ["I go east"] * 2
    assert server.requests[0]["messages"][-1] == {"role": "user", "content": "Begin your reply with exactly: I go"}


def test_images_go_where_the_text_puts_them(server):
    play(server, None, "tasks.a.images.keep=1", env="tests.support.plugins:Slides")
    old, _, new = (message["content"] for message in server.requests[-1]["messages"])
    assert [part["text"] for part in old] == ["Look: ", "(image no longer shown)"]
    png = base64.b64decode(new[1]["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert (new[0]["text"], PIL.Image.open(io.BytesIO(png)).size) == ("Look: ", (90, 60))


def test_parsed_tool_calls_reach_the_environment_as_text_and_are_all_answered(server):
    function = {"name": "look", "arguments": '{"at": 1}'}
    calls = [{"id": name, "type": "function", "function": function} for name in "xy"]
    group = play(server, in_turn(completion(None, tool_calls=calls), completion("Done")), env=f"{__name__}:Workshop")
    assert replies(group) == [
        "\n".join(['<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'] * 2),
        "Done",
    ]
    _, called, first, second = server.requests[-1]["messages"]
    assert (called["tool_calls"], second["tool_call_id"]) == (calls, "y")
    assert first == {"role": "tool", "tool_call_id": "x", "content": "A box."}
    assert server.requests[-1]["tools"] == [{"type": "function", "function": TOOL}]


def test_a_server_without_a_tool_parser_still_shows_the_tools(server):
    refusal = failure(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    group = play(
        server, lambda body: completion("raw") if "tool_choice" in body else refusal, env=f"{__name__}:Workshop"
    )
    assert (replies(group), group.faults, len(server.requests)) == (["raw", "raw"], (), 3)
    assert server.requests[-1]["tools"] and server.requests[-1]["messages"][-1]["role"] == "tool"


def test_an_agents_forced_call_and_response_format_reach_the_server(server):
    asked = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    asked["response_format"] = {"type": "json_object"}

    async def agent(client):
        return float((await say(client, "A", **asked)).content == "{}")

    group = play(server, lambda body: completion("{}"), env=named(with_client(agent)))
    assert group.episodes[0].reward == 1 and asked.items() <= server.requests[-1].items()


def test_a_reply_gets_the_room_that_is_left_and_a_full_context_is_scored(server):
    group = play(server, lambda body: OVERFLOW if "max_tokens" in body or body["messages"][1:] else completion("go"))
    assert (replies(group), group.episodes[0].stop, group.faults) == (["go"], Stop.CONTEXT_LIMIT, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (failure(500, "out of memory"), "answered 500: out of memory"),
        (failure(429, "too many tokens for your context window quota"), "answered 429"),
        (failure(400, "no images here"), "answered 400: no images here"),
        ((413, "<html>Request Entity Too Large</html>"), "answered 413"),
        ((200, "<html>Welcome</html>"), "no chat completion"),
        ((200, {"choices": []}), "no chat completion"),
        (completion(7), "not a chat message"),
        (completion("hal", "abort"), "broke off its reply"),
    ],
)
def test_what_goes_wrong_is_a_fault_and_no_score(server, answer, fault):
    group = play(server, in_turn(completion("go"), answer))
    assert not group.episodes and fault in group.faults[-1]


@pytest.mark.slow
def test_a_slow_server_is_a_fault(server):
    group = play(server, lambda body: time.sleep(3) or completion("late"), "faults.sample_timeout=1")
    assert not group.episodes and "no reply within 1 s" in group.faults[-1]


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_and_counted_but_spends_no_time_budget(server):
    limited, started = failure(429, "slow down", **{"Retry-After": "0.3"}), time.monotonic()
    group = play(server, lambda body: limited if len(server.requests) == 1 else completion("go"))
    assert (replies(group), len(group.faults)) == (["go", "go"], 1)
    group = play(server, in_turn(limited, completion("go")), "tasks.a.timeouts.episode=0.2")
    assert replies(group) == ["go", "go"] and time.monotonic() - started > 0.6


def test_the_key_is_sent_and_never_shown(server, monkeypatch):
    server.key = "sk-right"
    monkeypatch.setenv("OPENAI_API_KEY", "sk-right\n")
    assert "sk-right" not in repr(meet(server)[1])
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    with pytest.raises(InputError, match="401: Incorrect API key provided: Bearer <key>; check OPENAI_API_KEY"):
        meet(server)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "asked", "used", "warned"),
    [(["a"], [], "a", False), (["a"], ["b"], "a", True), (["a", "b"], ["b"], "b", False), ([], ["c"], "c", False)],
)
def test_the_model_is_the_named_one_or_the_only_one(server, models, asked, used, warned):
    server.models = models
    _, found, output = meet(server, *(f"model.path={name}" for name in asked))
    assert (found.model.name, server.requests[0]["model"], "warning" in output.getvalue()) == (used, used, warned)


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_may_be_spelled_in_any_usual_way(server, ending):
    assert meet(server, f"engine.url={server.url}{ending}")[1].model.name == "only"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.path=gamma-1", "has no model gamma-1; did you mean gamma-2"),
        ("engine.url={url}/other", "answered 404"),
        ("engine.url=127.0.0.1:{port}", "should look like"),
        ("engine.url=http://me:secret@127.0.0.1:{port}", "holds a password"),
    ],
)
def test_a_server_that_cannot_work_is_refused_at_the_start(server, setting, message):
    server.models = ["alpha", "gamma-2"]
    with pytest.raises(InputError, match=message):
        meet(server, setting.format(url=server.url, port=server.server_port))


def test_a_server_that_is_down_is_refused_at_the_start(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="gave no answer"):
        meet(server)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("prefix", "content", "ending", "expected"),
    [
        ("<think>", "<answer>5</answer>", "stop", "<think>Hm.</think><answer>5</answer>"),
        ("<think>", "<think>So.</think>5", "stop", "<think>Hm.So.</think>5"),
        ("", "5", "stop", "<think>Hm.</think>5"),
        ("", None, "length", "<think>Hm."),
        ("I say ", None, "stop", "I say Hm."),
        ("I say", "I say 5", "stop", "I say 5"),
    ],
)
def test_thoughts_that_the_server_gives_apart_are_put_back(server, key, prefix, content, ending, expected):
    group = play(server, in_turn(completion(content, ending, **{key: "Hm."})), f"tasks.a.reply_prefix='{prefix}'")
    assert replies(group)[0] == expected
