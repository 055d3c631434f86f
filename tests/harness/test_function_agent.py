"""A user's own agent, through the official client and a real socket: what is recorded, and what is a fault."""

import asyncio
import base64
import http.client
import io
import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest

from rollmesh.algorithms import to_samples
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import EnvFault, Fault, InputError
from rollmesh.harness import function_agent
from rollmesh.harness.guard import GuardedEnv
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.rollout.play import Player, play
from rollmesh.store.chats import write_chats
from rollmesh.types import Stop
from tests.support.agents import (
    END,
    TOKENIZER,
    TOOLS,
    WITH_TOOLS,
    AgentRig,
    Impatient,
    ask_again,
    assistant,
    ids,
    named,
    say,
    spelled,
    user,
    with_client,
)
from tests.support.chat_server import chat_server, completion
from tests.support.local import LocalMesh, tiny_run
from tests.support.models import CHATML
from tests.support.rig import Rig, configure, first, hang
from tests.support.vision import picture

CALLS = 'So <tool_call>{"name":"look","arguments":{"at":"é"}}</tool_call><tool_call>{"name":"walk"}</tool_call>'
ONCE = "faults.retries=0"


def asking(text):
    return ids(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


async def played(body, *overrides, **options):
    """The rig and its one episode, whose samples are checked against what the sampler got."""
    rig = AgentRig(with_client(body), *overrides, **options)
    group = await rig.group()
    assert group.faults == ()
    assert [sample.context for sample in to_samples([group], [True], 0)] == rig.contexts
    assert len(group.episodes[0].turns) == len(rig.contexts)
    return rig, group.episodes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "options", "sent_back", "expected"),
    [
        ("", {}, "{}", spelled("Escape the")),
        ("I go", {}, "I go{}", ids("I go") + spelled("Escape the")),
        ("I go", {}, "{}", spelled("Escape the")),
        ("", {"stop": " t"}, "{}", spelled("Escape")),
        ("", {"stop": " t"}, "{} t", spelled("Escape t")),
        ("", {}, "{} maze", spelled("Escape the") + ids(" maze")),
        ("", {}, "{:.6} north", spelled("Escape ") + ids("north")),
        ("", {}, "Light", ids("Light")),
    ],
    ids=["whole", "prefilled", "without its prefill", "stopped", "with its stop", "added to", "edited", "replaced"],
)
async def test_a_reply_that_comes_back_keeps_its_sampled_ids(prefill, options, sent_back, expected):
    async def body(client):
        reply = await say(client, "A", *[assistant(prefill)] * bool(prefill), **options)
        await say(client, "A", assistant(sent_back.format(reply.content)), "B")
        return 0.5, True

    rig, episode = await played(body, replies=["Escape the"])
    assert rig.contexts == [asking("A") + ids(prefill), asking("A") + expected + ids("<|im_end|>\n") + asking("B")]
    assert episode.calls[0].sampled == (spelled("Escape t") if options else (*spelled("Escape the"), END))
    assert (episode.reward, episode.success, episode.stop, episode.calls[0].cut) == (0.5, True, Stop.DONE, False)


async def test_a_cut_reply_is_continued_from_its_ids():
    async def body(client):
        start = (await say(client, "A", max_tokens=4)).content
        rest = (await say(client, "A", assistant(start))).content
        await say(client, "A", assistant(start + rest), "B")
        return 1

    rig, episode = await played(body)
    assert rig.contexts[1] == asking("A") + spelled("Esca")
    assert rig.contexts[2] == (*rig.contexts[1], *spelled("Escape"), END, *ids("\n"), *asking("B"))
    assert [call.cut for call in episode.calls] == [True, False, False] and episode.success


@pytest.mark.parametrize(
    "template",
    [WITH_TOOLS, CHATML, "{{ raise_exception('no tools') if tools }}" + CHATML],
    ids=["a template that shows tools", "drops them", "refuses them"],
)
async def test_tool_calls_come_back_as_the_ids_that_were_sampled(template):
    async def body(client):
        async with client.chat.completions.stream(model="any", messages=[user("A")], tools=[]) as stream:
            assert (await stream.get_final_completion()).choices[0].message.content == CALLS[:32]
        message = (await say(client, "A", tools=TOOLS)).model_dump()
        message["tool_calls"][0]["function"]["arguments"] = json.dumps({"at": "é"}, indent=1)  # as frameworks do
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "seen"} for call in message["tool_calls"]]
        await say(client, "A", message, *answers, tools=TOOLS)
        return 1

    rig = AgentRig(with_client(body), replies=[CALLS[:32], CALLS], template=template)
    rig.sample = lambda request, affinity, sample=rig.sample: sample(replace(request, max_tokens=200))
    episode = await rig.episode()
    _, one, two = rig.contexts
    assert two[: len(one) + len(rig.replies[1])] == one + rig.replies[1]
    assert '"name": "walk"' in TOKENIZER.decode(one) and TOKENIZER.decode(two).count("seen") == 2
    assert [turn.asked.after for turn in episode.turns] == [None, None, 1]
    assert episode.turns[1].outcome.observation.role == "tool"


async def test_sub_agents_and_a_rewritten_history_branch(tmp_path):
    async def body(client):
        plan = await say(client, "A")
        await asyncio.gather(say(client, "sub"), say(client, "sub"))
        second = await say(client, "A", plan, "B")
        await say(client, "summary", second, "C")
        return 1

    rig, episode = await played(body, f"run.dir={tmp_path}", replies=["Escape", "one", "two", "Light"])
    assert (episode.calls[3].parent, episode.calls[3].shared) == (0, len(asking("A")) + 7)
    assert rig.contexts[4] == (*asking("summary"), *spelled("Light"), END, *ids("\n"), *asking("C"))
    assert len({request.seed for request in rig.seen("generate")}) == 5

    await rig.train()
    write_chats(tmp_path, ["train"], out := tmp_path / "chats.jsonl", unique=True)
    chats = [[one["content"] for one in json.loads(line)["messages"]] for line in out.read_text().splitlines()]
    assert chats == [["sub", "one"], ["sub", "two"], ["A", "Escape", "B", "Light"], ["summary", "Light", "C", "Light"]]


async def test_images_reach_the_sampler_and_the_run_folder(tmp_path):
    def showing(image):
        url = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
        return user([{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": url}}])

    async def body(client):
        await say(client, showing(picture(0)), await say(client, showing(picture(0))), showing(picture(1)))
        return 1

    task = f"tasks.walk={{env: '{named(with_client(body))}', images: {{keep: 1}}}}"
    rig = Rig(configure(task, f"run.dir={tmp_path}"))
    await rig.train()
    assert {request.images for request in rig.seen("generate")} == {(picture(0),), (picture(1),)}
    assert {path.stem for path in (tmp_path / "images").iterdir()} == {picture(0).digest, picture(1).digest}


@pytest.mark.slow
async def test_a_retried_or_abandoned_request_is_trained_on_once_or_never():
    async def body(client):
        async def note(request):
            if request.headers["x-stainless-retry-count"] != "0":
                request.extensions["timeout"]["read"] = 60

        client._client.event_hooks["request"].append(note)
        reply = await say(client, "slow", timeout=1)
        again = await say(client, "slow", extra_headers={"x-stainless-retry-count": "1"})  # as if that had been lost
        racing = asyncio.create_task(say(client, "dropped"))
        while len(rig.contexts) < 3:
            await asyncio.sleep(0.01)
        racing.cancel()
        await asyncio.wait([racing])
        await say(client, "last")
        return reply.content == again.content == "Escape"

    rig = AgentRig(with_client(body), replies=["Escape", "Light"])
    rig.trouble("generate", hang, lambda count, _: count in (1, 3))
    episode = await rig.episode()
    assert rig.contexts == [asking(text) for text in ("slow", "slow", "dropped", "last")]
    assert list(episode.contexts()) == [asking("slow"), asking("last")]
    assert ([turn.reply for turn in episode.turns], episode.reward) == (["Escape", "Light"], 1)
    assert episode.turns[0].outcome.observation.text == "last"


async def test_a_request_that_is_given_up_is_aborted_and_is_no_turn():
    rig = Impatient(ask_again, "tasks.walk.max_turns=1")
    episode = await asyncio.wait_for(rig.episode(), 60)
    assert rig.aborted and list(episode.contexts()) == [asking("again")]
    assert ([turn.reply for turn in episode.turns], episode.reward, episode.stop) == (["Escape"], 1, Stop.DONE)


@pytest.mark.slow
async def test_an_agent_that_ends_aborts_a_request_whose_connection_stays_open():
    sampling, connections = threading.Event(), []

    def agent(base_url, seed, config):
        url = httpx.URL(f"{base_url}/chat/completions")
        connections.append(connection := http.client.HTTPConnection(url.host, url.port))
        body = json.dumps({"model": "any", "messages": [user("A")]})
        connection.request("POST", url.path, body, {"Content-Type": "application/json"})
        return sampling.wait(60)

    rig = AgentRig(agent, ONCE).trouble("generate", lambda: sampling.set() or hang())
    group = await asyncio.wait_for(rig.group(), 60)
    connections[0].close()
    assert not group.episodes and "stopped waiting for its last reply" in group.faults[0]


@pytest.mark.slow
@pytest.mark.parametrize("watch", [None, Fault("the EnvProxy failed")], ids=["has no watch", "loses it"])
async def test_a_session_that_cannot_tell_of_giving_up_still_plays(watch):
    async def given_up():
        raise watch

    async def open_session(task, isolated):
        env = GuardedEnv(rig.config.tasks[task])
        methods = {name: getattr(env, name) for name in ("reset", "step", "finish", "close")}
        return SimpleNamespace(**methods, **({"given_up": given_up} if watch else {}))

    rig = AgentRig(with_client(swallowing), ONCE).trouble("generate", lambda: asyncio.sleep(0.01))
    rig.open = open_session
    assert (await rig.episode()).reward == 1


async def swallowing(client, **options):
    with suppress(openai.OpenAIError):
        await say(client.with_options(max_retries=0), "A", **options)
        return 1
    return 0


async def test_a_sampler_s_fault_is_no_reward_although_the_agent_swallows_it():
    rig = AgentRig(with_client(swallowing)).trouble("generate", Fault("the Policy died"), first(1))
    group = await rig.group()
    assert (group.faults, [episode.reward for episode in group.episodes]) == (("the Policy died",), [1])
    assert len({request.seed for request in rig.seen("generate")}) == 1


@pytest.mark.slow
async def test_nor_is_a_sampler_that_is_too_slow_for_the_agent_s_client():
    gave_up = threading.Event()

    async def body(client):
        await say(client, "A")
        reward = await swallowing(client, timeout=1)
        await client.models.list()
        gave_up.set()
        return reward

    rig = AgentRig(with_client(body), ONCE)
    group = await rig.trouble("generate", lambda: asyncio.to_thread(gave_up.wait, 60), lambda n, _: n == 2).group()
    assert not group.episodes and "client timed out" in group.faults[0]


@pytest.mark.parametrize("racing", [False, True])
async def test_nor_is_a_reply_that_the_agent_gave_up_on_unless_it_took_another_instead(racing, monkeypatch):
    sent, gave_up, arrived, make = threading.Event(), threading.Event(), [], function_agent._Waiting
    monkeypatch.setattr(function_agent, "_Waiting", lambda *fields: arrived.append(make(*fields)) or arrived[-1])

    async def body(client):
        asked = [asyncio.create_task(say(client, "A")) for _ in range(1 + racing)]
        while len(arrived) < len(asked):
            await asyncio.sleep(0.01)
        sent.set()
        if racing:
            await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        while len(rig.contexts) < len(asked):
            await asyncio.sleep(0.01)
        for one in asked:
            one.cancel()
        while not all(one.answer.done() for one in arrived):
            await asyncio.sleep(0.01)
        gave_up.set()
        return 0

    rig = AgentRig(with_client(body), ONCE)
    rig.trouble("generate", lambda: asyncio.to_thread(gave_up.wait, 60), lambda count, _: count > racing)
    group = await rig.trouble("generate", lambda: asyncio.to_thread(sent.wait, 60)).group()
    assert [len(episode.calls) for episode in group.episodes] == [1] * racing
    assert racing or "stopped waiting for its last reply" in group.faults[0]


async def crash(client):
    raise KeyError("lost")


async def spin(client):
    while True:
        time.sleep(0.01)


async def leave(client):
    raise SystemExit(0)


def returning(value):
    async def body(client):
        return value

    return body


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "message"),
    [
        (crash, "step: KeyError: 'lost'"),
        (leave, "the agent raised SystemExit"),
        (lambda client: hang(), "step gave no answer within"),
        (spin, "step gave no answer within"),
        (returning(float("nan")), "the reward nan is not a finite number"),
        (returning((float("inf"), True)), "the reward inf is not a finite number"),
        (returning(None), "should return a reward or (reward, success), not None"),
        (lambda client: swallowing(client, top_p=0.9), "last request was refused: top_p can only be 1"),
    ],
)
async def test_an_agent_that_fails_is_dropped_and_leaves_no_thread(then, message, monkeypatch):
    async def body(client):
        await say(client, "A")
        return await then(client)

    monkeypatch.setattr(function_agent, "_GRACE_SECONDS", 0.01)
    limits = ["tasks.walk.timeouts={step: 0.2, close: 0.5}"] if "no answer" in message else []
    group = await AgentRig(with_client(body), ONCE, *limits).group()
    assert not group.episodes and message in group.faults[0]
    for thread in [thread for thread in threading.enumerate() if thread.name == "agent"]:
        await asyncio.to_thread(thread.join, 30)
        assert not thread.is_alive()


async def test_an_agent_that_never_calls_the_model_is_a_fault():
    group = await AgentRig(with_client(returning(1)), ONCE).group()
    assert not group.episodes and "without calling the model" in group.faults[0]


async def test_a_crash_that_recurs_follows_on_crash():
    async def body(client):
        return int((await say(client, "A")).content)

    episode = await AgentRig(with_client(body), "tasks.walk.on_crash=fail").episode()
    assert (episode.stop, episode.reward, len(episode.calls), episode.turns[0].reply) == (Stop.CRASH, 0, 1, "Escape")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "stop", "turns"),
    [
        ("tasks.walk.max_turns=2", Stop.TURN_LIMIT, 2),
        ("tasks.walk.timeouts.episode=1e-9", Stop.TIME_LIMIT, 1),
        ("model.max_context=40", Stop.CONTEXT_LIMIT, 2),
    ],
)
@pytest.mark.parametrize("handled", [True, False])
async def test_a_limit_is_scored_by_the_agent_or_else_as_zero(limit, stop, turns, handled):
    async def body(client):
        messages = ["A"]
        with suppress(*[openai.BadRequestError] * handled):
            while True:
                messages += [await say(client, *messages), "B"]
        return 0.25

    _, episode = await played(body, limit)
    assert (episode.stop, len(episode.turns), episode.reward) == (stop, turns, 0.25 * handled)


async def test_an_agent_may_shorten_a_context_that_overflowed():
    async def body(client):
        with pytest.raises(openai.BadRequestError) as refused:
            await say(client, "long " * 100)
        await say(client, "short", metadata={"state_key": "here"})
        return refused.value.code == "context_length_exceeded"

    _, episode = await played(body, "model.max_context=40", "tasks.walk.max_turns=1")
    seen = episode.opening.observation
    assert (episode.stop, episode.reward, seen.text, seen.state_key) == (Stop.DONE, 1, "short", "here")


async def test_blocking_agents_with_the_synchronous_client_run_side_by_side():
    together = threading.Barrier(3, timeout=60)

    def agent(base_url, seed, config):
        together.wait()
        assert httpx.get(base_url.rsplit("/", 2)[0] + "/v1/models").status_code == 404
        with openai.OpenAI(base_url=base_url, api_key="any") as client:
            reply = client.chat.completions.create(model="any", messages=[user("A")], temperature=0, seed=1)
        return seed + config["bonus"], reply.choices[0].message.content == "I goEscape"

    rig = AgentRig(agent, "tasks.walk={config: {bonus: 0.5}, reply_prefix: I go}")
    assert [(episode.reward, episode.success) for episode in (await rig.group(3)).episodes] == [(7.5, True)] * 3
    assert len({request.seed for request in rig.seen("generate") if request.temperature == 1}) == 3


async def test_a_plain_function_may_run_an_event_loop_of_its_own():
    def agent(base_url, seed, config):  # as the `run_sync` of a framework does
        return asyncio.run(with_client(swallowing)(base_url, seed, config))

    group = await AgentRig(agent, ONCE).group()
    assert (group.faults, [episode.reward for episode in group.episodes]) == ((), [1])


async def test_a_lease_is_unclean_only_if_the_agent_had_to_be_cancelled(monkeypatch):
    async def busy(client):
        await swallowing(client)
        await hang()

    for body, grace in ((swallowing, 60), (busy, 0.01)):
        monkeypatch.setattr(function_agent, "_GRACE_SECONDS", grace)
        env = GuardedEnv(configure(f"tasks.walk.env={named(with_client(body))}").tasks["walk"])
        await env.reset(0)
        with suppress(EnvFault):
            await env.close()
        assert env.answered == (body is swallowing)


async def test_an_agent_is_evaluated_on_another_server():
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]

    async def body(client):
        message = await say(client, "A", tools=TOOLS)
        answers = [{"role": "tool", "tool_call_id": one.id, "content": one.function.name} for one in message.tool_calls]
        await say(client, "A", message, *answers, tools=TOOLS, max_tokens=5)
        return 1

    rig = AgentRig(with_client(body))
    with chat_server(lambda _: completion(None, tool_calls=calls)) as server:
        remote = OpenAIClient.at(server.url, "only", 60, {})
        rig.collection = Collection(rig.config.tasks, rig, remote, rig.renderer, 0)
        assert (await rig.episode()).success
        await remote.close()
    last = server.requests[-1]
    assert last["messages"][2:] == [{"role": "tool", "tool_call_id": name, "content": name} for name in "ab"]
    assert last["max_tokens"] == 5


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("{env: 'json:loads'}", "nor a function of"),
        ("{env: 'tests.support.agents:fan_out', system_prompt: Go.}", "system_prompt cannot apply"),
        ("{env: 'agent/tests.support.agents:fan_out'}", "this is an agent"),
    ],
)
def test_what_cannot_apply_is_refused_before_the_run(task, message):
    with pytest.raises(InputError, match=message):
        run_preflight(configure(f"tasks.walk={task}"), training=True)


def test_the_example_s_size_holds_rows_out():
    assert run_preflight(load_config(["own_agent", "dry_run"]), training=True).schedule.sizes == {"maze_agent": 432}


async def test_a_person_plays_the_example_as_its_model():
    replies = io.StringIO('"I go north"\n"up"\n')
    await play("maze", load_config(["own_agent"]).tasks["maze_agent"], 0, Player(replies, out := io.StringIO(), True))
    shown = [json.loads(line) for line in out.getvalue().splitlines()]
    rooms = ["Light to the north, a pit to the east."] * 3
    assert [one["observation"] for one in shown] == [*rooms, ""]
    assert shown[-1]["done"] and not shown[-1]["reward"]  # it was cut short, and does not catch the error


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["{name: gigpo}", "{name: ppo}"])
async def test_branching_episodes_train_with_exact_log_probs(tiny, tmp_path, algorithm):
    agent = [
        "tasks.parity={env: 'tests.support.agents:fan_out', max_turns: 4}",
        "rollout={groups: 1, temperature: 0.7}",
    ]
    settings = [*tiny_run(tiny, tmp_path), *agent, f"algorithm={algorithm}", "run.steps=2", "eval.every=0"]
    rows = await LocalMesh(
        load_config(overrides=settings + ["reward.turn_discount=0.9"] * ("gigpo" in algorithm))
    ).train()
    assert [(row["rollout/episode_length"], row["rollout/faults"]) for row in rows] == [(4, 0)] * 2
    assert all(row["train/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0 for row in rows)
