"""Parsers of what a user types. Each gives a value, or a refusal that the command prints as bad input."""

from contextlib import contextmanager
from unittest import mock

from rollmesh.cluster.sweep.space import make_points
from rollmesh.config import dump_config, load_config, secrets
from rollmesh.config.compat.hydra import flags_as_arguments
from rollmesh.config.load import secret_variables
from rollmesh.config.sources import parse_override, read_mapping
from rollmesh.envs.waa.tasks import _expand
from rollmesh.utils import redaction
from rollmesh.web import addresses
from tests.support.parsers.listing import in_file, parser


@contextmanager
def _forgetting_secrets():
    """Loading a config teaches the process its secrets, which it would then mask in other tests' output."""
    with mock.patch.object(redaction, "_values", set()), mock.patch.dict(secrets._as_given):
        yield


def _survives_storing(config):
    with mock.patch.dict("os.environ", secret_variables(config)):
        assert load_config([str(in_file(dump_config(config), "stored.yaml"))]) == config


@parser("+a.b={c: [1, 2.5e-3, 'd'], e: &x null, f: *x}", "run.dir=007", 'tasks.a.system_prompt="a\\tb: #c"')
def overrides(text):
    value = parse_override(text)
    for part in text.partition("=")[0].strip().lstrip("+").split("."):
        value = value[part]


@parser('a: &x {b: [1, "c\\n"]}\nd:\n  <<: *x\n  e: !!int 3\n  f: |\n    g\nrun: {dir: 2026.10}\n')
def yaml_files(text):
    assert isinstance(read_mapping(in_file(text, "any.yaml")), dict)


@parser(
    "optim={lr: 1e-5, betas: [0.9, 0.99]}\nrollout.n=4\ndata.train=[{task: maze, groups: 2}]\nrun.epochs=2",
    "tasks.a={env: maze, config: {url: 'http://u:p@h', password: abcdefghi}, machines: [{name: m, settle: 1}]}",
    "actor_rollout_ref.rollout.n=4\ndata.train_batch_size=8\nalgorithm.adv_estimator=grpo\ntrainer.save_freq=-1",
    slow=True,
)
def command_lines(text):
    with _forgetting_secrets():
        _survives_storing(load_config([], text.split("\n")))


@parser(
    "defaults: [_self_, ppo_trainer]\nrun: {steps: 3}\ntasks:\n  a: {env: maze, timeouts: {step: 5}}\n",
    "tasks:\n  a:\n    agent_type: sokobanAgent\n    agent_config: {max_turns: 2}\n    env_config: {num_boxes: 1}\n",
    "actor_rollout_ref:\n  actor: {optim: {lr: 1e-6}}\n  rollout: {n: '${trainer.nnodes}'}\ntrainer: {nnodes: 2}\n",
    slow=True,
)
def config_files(text):
    with _forgetting_secrets():
        _survives_storing(load_config([str(in_file(text, "config.yaml"))]))


@parser("train -cn a --config-path=b c=1 -- d=2")
def hydra_flags(text):
    moved = flags_as_arguments(text.split(" "))
    assert flags_as_arguments(moved) == moved


@parser('a.b=1,[2,3],\'x,y\',{c: "d\\""}\nc=loguniform:1e-6:1e-4', "a=1\nb=int:1:9", "a=1\nb=choice:x,y")
def sweep_axes(text):
    grid, _, draws = text.partition("\n")
    points = make_points([grid], draws.split("\n"), samples=2)
    assert points == make_points([grid], draws.split("\n"), samples=2) and all(all(one.values()) for one in points)


@parser("HTTP://user:pass@10.0.0.4:5000/a/", "[::ffff:1.2.3.4]:80", "0x7f.1", refusals=())
def server_addresses(text):
    """It only parses: nothing is contacted."""
    try:
        url = addresses.parse_url(text)
    except ValueError:
        return
    assert addresses.name_of(addresses.parse_url(str(url))) == addresses.name_of(url)


@parser("notepad-{08..12}-WOS")
def task_ranges(text):
    ids = _expand(text)
    assert len(set(ids)) == len(ids) > 0
