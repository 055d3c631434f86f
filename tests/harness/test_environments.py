"""What any environment may do: open with messages, name components, score groups and follow the run's progress."""

import asyncio
from dataclasses import replace

import httpx

from rollmesh import Env, Observation, Outcome
from tests.support.datasets import Played


def user(text):
    return {"role": "user", "content": text}


class Briefed(Env):
    async def reset(self, seed):
        return [
            {"role": "system", "content": "Rules."},
            user("One?"),
            {"role": "assistant", "content": "1"},
            user("Go"),
        ]

    async def step(self, reply):
        return Outcome([user(f"{reply} seen"), user("More")], components={"steps": 1, reply: 0.5})


def test_messages_open_an_episode_and_answer_a_reply_and_components_add_up():
    played = Played([["a", "b"]], "tasks.briefed.max_turns=2", env=Briefed)
    opening = "system: Rules.<|end|>user: One?<|end|>assistant: 1<|end|>user: Go<|end|>assistant: "
    assert played.contexts == [opening, f"{opening}a<|end|>user: a seen<|end|>user: More<|end|>assistant: "]
    assert played.episodes[0].components == {"steps": 2, "a": 0.5, "b": 0.5}


def test_a_full_context_loses_whole_turns_and_none_of_the_opening():
    settings = "tasks.briefed={max_turns: 4, truncation: left}", "model.max_context=4100"
    last = Played([list("abcd")], *settings, env=Briefed).contexts[-1]
    opening = "system: Rules.<|end|>user: One?<|end|>assistant: 1<|end|>user: Go<|end|>assistant: "
    assert last == f"{opening}c<|end|>user: c seen<|end|>user: More<|end|>assistant: "


def test_a_component_that_is_no_number_is_a_fault():
    class Vague(Briefed):
        async def step(self, reply):
            return Outcome(Observation(""), components={"form": "good"})

    played = Played(["a"], env=Vague)
    assert not played.episodes and "the component form, 'good' is not a finite number" in played.faults[0]


def test_an_environment_on_machines_learns_the_step_and_scores_its_group():
    playing = []

    class Contest(Env):
        async def reset(self, seed):
            playing.append(self.config["name"])
            return Observation(f"Step {self.training_progress.step} of {self.training_progress.steps}")

        async def step(self, reply):
            await asyncio.sleep(0.01)
            assert playing.count(self.config["name"]) == 1
            playing.remove(self.config["name"])
            return Outcome(Observation(""), reward=1, done=True)

        async def finish(self):
            return Outcome(Observation(""), reward=10)

        async def score_group(self, seed, episodes):
            ranks = sorted(episode.turns[0].reply for episode in episodes)
            return [replace(one.final, reward=one.final.reward * ranks.index(one.turns[0].reply)) for one in episodes]

    machines = [{"name": name, "config": {"name": name}} for name in ("left", "right")]
    played = Played(list("cadb"), env={"env": Contest, "machines": machines})
    assert (played.rewards, played.faults) == ([21, 1, 31, 11], ())
    assert {episode.machine for episode in played.episodes} == {"left", "right"}
    assert played.contexts[0] == "user: Step 3 of 9<|end|>assistant: "


def test_an_agent_learns_the_step_and_names_components():
    def agent(base_url, seed, config, training_progress):
        body = {"model": "policy", "messages": [user("Hello")]}
        httpx.post(f"{base_url}/chat/completions", json=body, timeout=60).raise_for_status()
        return {"score": 0.5, "success": True, "step": training_progress.step, "note": "fine"}

    (episode,) = Played(["a"], env=agent).episodes
    assert (episode.reward, episode.success, episode.components) == (0.5, True, {"step": 3})
    assert episode.final.info == {"note": "fine"}


def test_the_agent_layer_passes_on_the_step_and_the_components(tmp_path):
    (tmp_path / "counted.py").write_text(
        "from rollmesh import Env, Outcome\n"
        "class Counted(Env):\n"
        "    def reset(self, seed): return 'Go'\n"
        "    def step(self, reply): return Outcome('', components={'steps': self.training_progress.step})\n"
    )
    task = {"env": f"agent/{tmp_path}/counted.py:Counted", "agent_config": {"max_actions_per_turn": 2}}
    (episode,) = Played(["x</think><answer>a || b</answer>"], env=task).episodes
    assert episode.components == {"steps": 6}
