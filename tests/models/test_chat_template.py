"""A model is given a chat template; and a person or a script plays a model by its template alone."""

import io
import json
import shutil

import pytest

from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import InputError
from rollmesh.models.chat_template import read_template
from rollmesh.models.info import inspect_model
from rollmesh.rollout.play import Player, play
from rollmesh.rollout.template import ChatTemplate
from rollmesh.utils.console import Console
from tests.support.datasets import Played, exact
from tests.support.models import CHATML
from tests.support.templates import FOLDER, published

ADD = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"


def add(a: int) -> int:
    """Add three."""
    return a + 3


@pytest.fixture
def base(tiny, tmp_path):
    """As a base model is published: without a template, and with another end than that of a turn."""
    folder = shutil.copytree(tiny, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|im_start|>"}))
    return folder


def inspect(folder, *overrides):
    return inspect_model(load_config(overrides=[f"model.path={folder}", *overrides]).model)


def with_tools(tmp_path, template):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "2+3?", "answer": "5"}\n' * 20)
    (tmp_path / "chat_template.jinja").write_text(published(template))
    task = {"path": str(tmp_path / "rows.jsonl"), "rewards": "tests.support.datasets:exact", "tools": f"{__name__}:add"}
    settings = [f"model.path={tmp_path}", "tasks.t=" + json.dumps({"env": "dataset", "config": task})]
    return load_config(overrides=[*settings, "engine={name: scripted, replies: [x]}", "eval.every=0"])


@pytest.mark.slow
def test_a_base_model_takes_a_template_from_a_file_or_a_model_and_stops_where_it_ends_a_reply(base, tiny):
    with pytest.raises(InputError, match=r"has no chat template.*model\.chat_template"):
        inspect(base)
    for source, template in ((tiny, CHATML), (FOLDER / "qwen2_5.jinja", published("qwen2_5"))):
        model = inspect(base, f"model.chat_template={source}")
        assert (model.template, model.stop_ids) == (template, (0, 1))


@pytest.mark.slow
def test_a_template_whose_end_the_model_has_no_token_for_needs_stop_tokens(base):
    given = f"model.chat_template={FOLDER / 'llama3.jinja'}", "model.chat_template_kwargs={bos_token: ''}"
    with pytest.raises(InputError, match=r"follows a reply with '<\|eot_id\|>'.*model\.stop_tokens"):
        inspect(base, *given)
    assert inspect(base, *given, "model.stop_tokens=[<|im_end|>]").stop_ids == (1,)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.jinja", None, "there is no file"),
        ("a.jinja", "Hello", "has no chat template"),
        ("a.json", "[", "cannot read"),
    ],
)
def test_what_is_no_template_is_refused(tmp_path, file, content, message):
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=f"^model.chat_template: .*{message}"):
        read_template("model.chat_template", str(tmp_path / file))


def test_a_template_of_its_own_for_tools_is_used_with_tools(tmp_path):
    named = [{"name": "default", "template": "\n{{ 'plain' }} \n"}, {"name": "tool_use", "template": "{{ tools }}\n\n"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    both = ChatTemplate("", read_template("model.path", str(tmp_path)), {})
    for tools, one in zip((None, [1]), named, strict=True):
        assert both.apply([], tools) == ChatTemplate("", one["template"], {}).apply([], tools)


@pytest.mark.slow
def test_a_dry_run_reads_the_form_of_the_model_s_template(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(published("qwen3_5_think"))
    replies = [[f"{ADD}?</think>{ADD}", "</think>5"], [ADD]]  # the second never ends the thoughts that its prompt opens
    played = Played(replies, f"model.path={tmp_path}", tools=add, rewards=exact)
    assert [episode.components["tool_calls"] for episode in played.episodes] == [1, 0]
    assert played.episodes[0].turns[0].outcome.observation.text == "5"


@pytest.mark.slow
async def test_so_does_play(tmp_path):
    config, out = with_tools(tmp_path, "qwen3_coder"), io.StringIO()
    await play("t", config.tasks["t"], 0, Player(io.StringIO(json.dumps(ADD)), out, True), config.model)
    assert json.loads(out.getvalue().splitlines()[1])["observation"] == "5"


@pytest.mark.slow
def test_tools_in_a_form_that_cannot_be_read_are_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match=r"task t has tools, but .* called as .*<atem:invoke.*cannot read"):
        run_preflight(with_tools(tmp_path, "muse_glimmer"), training=True)


def test_a_dry_run_without_the_model_says_which_form_it_reads(tmp_path):
    config, out = with_tools(tmp_path, "qwen3"), io.StringIO()
    (tmp_path / "chat_template.jinja").unlink()
    run_preflight(config, training=True, console=Console(out))
    assert "has no chat template, so tool calls are read between <tool_call> tags" in " ".join(out.getvalue().split())
