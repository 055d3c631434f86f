"""Sokoban, Tetris and Blocksworld, played through the agent layer."""

import json
import os
import random
import subprocess
import sys
from functools import partial

import pytest

from rollmesh.config import Task
from rollmesh.envs.text.blocksworld import Blocksworld
from rollmesh.envs.text.sokoban import Sokoban
from rollmesh.envs.text.sokoban_rooms import Room
from rollmesh.envs.text.tetris import Tetris
from rollmesh.errors import InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env, size_of
from rollmesh.rollout.schedule import FIRST_EVAL_SEED
from tests.support.games import STEPS, played, solve_blocksworld, solve_sokoban, solve_tetris, state_in, where

BLOCK_MOVES = [f"(move {block} to {onto})" for block in (1, 2, 3) for onto in (0, 1, 2, 3)]
MODES = "text", "1d", "2d_sparse", "2d_compact"


async def wins(name, config, player, seeds=range(100)):
    return sum([(await played(name, config, seed, player))[-1].success for seed in seeds])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "solver", "actions"),
    [
        ("sokoban", solve_sokoban, list(STEPS)),
        ("tetris", solve_tetris, ["Left", "Right", "Down"]),
        ("blocksworld", solve_blocksworld, BLOCK_MOVES),
    ],
)
async def test_a_solver_always_wins_and_chance_mostly_loses(name, solver, actions):
    rng = random.Random(0)
    assert await wins(name, {}, solver) == 100
    assert await wins(name, {}, lambda state: rng.choices(actions, k=5)) < 35


@pytest.mark.parametrize(
    "config",
    [
        {"dim_room": [8, 8], "search_depth": 30},
        {"dim_room": [6, 7], "num_boxes": 2},
        {"agent_config": {"max_turns": 1, "max_actions_per_turn": 2}},
        {"max_steps": 3},
    ],
)
async def test_a_room_can_be_solved_within_the_agents_limits(config):
    assert await wins("sokoban", config, solve_sokoban, range(FIRST_EVAL_SEED - 8, FIRST_EVAL_SEED + 8)) == 16


@pytest.mark.parametrize("mode", MODES)
async def test_each_picture_of_the_blocks_is_enough_to_win(mode):
    config = {"num_blocks": 5, "render_mode": mode}
    assert await wins("blocksworld", config, partial(solve_blocksworld, mode=mode), range(10)) == 10


TRANSCRIPTS = """
import asyncio, json
from tests.support.games import played
games = {"sokoban": {"num_boxes": 2}, "tetris": {"box_type": 3}, "blocksworld": {"num_blocks": 5}}
async def transcripts():
    player = lambda state: ["Down", "Left", "Down", "Down", "(move 1 to 0)"]
    episodes = [await played(*game, seed, player) for game in games.items() for seed in (1, 2, 2**30)]
    return json.dumps([[(one.observation.text, one.reward) for one in episode] for episode in episodes])
"""


@pytest.mark.slow
async def test_a_seed_gives_the_same_episode_in_another_process():
    command = [sys.executable, "-c", f"{TRANSCRIPTS}print(asyncio.run(transcripts()))"]
    there = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True, timeout=60)
    exec(TRANSCRIPTS, scope := {})
    assert there.strip() == await scope["transcripts"]()
    assert len(set(map(str, json.loads(there)))) == 9


@pytest.mark.parametrize(
    ("rules", "config", "key"),
    [
        (Sokoban, {"dim_room": [4, 5]}, lambda state: (where(state, "#"), where(state, "OS"))),
        (Blocksworld, {"num_blocks": 2}, str),
    ],
)
def test_evaluation_sees_no_puzzle_of_training_even_where_there_are_few(rules, config, key):
    def overlap(game):
        sides = [{key(game.start(first + seed).text) for seed in range(100)} for first in (0, FIRST_EVAL_SEED)]
        return sides[0] & sides[1]

    assert not overlap(rules(config))
    assert overlap(rules(config | {"held_out": 0}))


def test_sokobans_pushes_and_rewards():
    game, state = Sokoban({}), "#######\n#PXO__#\n#_XXO_#\n#___O_#\n#######"
    game.start(0)
    game.room = Room((5, 7), where(state, "_OXP"), where(state, "O"), where(state, "X"), (1, 1))
    outcomes = [game.act(action) for action in ("up", "2", "RIGHT", "Up", "Right", "Right", "jump")]
    assert [outcome.reward for outcome in outcomes] == pytest.approx([-0.1, -0.1, -0.1, -0.1, 0.9, -1.1, 0])
    assert [outcome.valid for outcome in outcomes] == [True] * 6 + [False]
    assert outcomes[2].observation.text.split("\n")[2] == "#PXXO_#"  # a box does not push a box
    assert [outcome.observation.text.split("\n")[1] for outcome in outcomes[4:6]] == ["#_P√__#", "#__SX_#"]


async def test_the_last_push_pays_for_the_move_the_target_and_the_room():
    (outcome,) = await played("sokoban", {"search_depth": 1}, 0, lambda state: [*solve_sokoban(state), "Up"])
    assert (outcome.reward, outcome.done, len(outcome.info["actions"])) == (pytest.approx(10.9), True, 1)


async def test_the_lookups_change_the_symbols_the_actions_and_the_prompt():
    usual = (await find_env("sokoban")({}).reset(3)).text
    env = find_env("sokoban")({"grid_lookup": {"0": "W"}, "action_lookup": {1: "North"}})
    text = (await env.reset(3)).text
    assert state_in(text) == state_in(usual).replace("#", "W")
    assert "W wall" in text and "North, Down, Left, Right" in text
    assert [env.env.act(action).valid for action in ("north", "Up")] == [True, False]


async def test_the_picture_of_a_room_tells_every_kind_of_cell_apart():
    env = GuardedEnv(Task(env="sokoban", config={"render_mode": "rgb_array", "dim_room": [6, 7]}))
    shown = (await env.reset(0)).observation
    assert (state_in(shown.text), shown.images[0].size) == ("<image>", (7 * 32, 6 * 32))
    game, tiles = Sokoban({"render_mode": "image"}), {}
    for player in (0, 1), (0, 5):
        game.start(0)
        floor = frozenset((0, x) for x in range(1, 7))
        game.room = Room((1, 7), floor, frozenset({(0, 2), (0, 3), (0, 5)}), frozenset({(0, 3), (0, 4)}), player)
        seen = game.act("Up").observation
        tiles |= {cell: seen.images[0].crop((32 * x, 0, 32 * x + 32, 32)) for x, cell in enumerate(seen.state_key)}
    assert len({tile.tobytes() for tile in tiles.values()}) == len(tiles) == 7


def tetris_with(config, state):
    game = Tetris(config)
    next(seed for seed in range(500) if game.start(seed).text == state)
    return game


def test_a_piece_moves_only_when_told_and_settles_where_it_cannot_fall():
    game = tetris_with({"dim_x": 2, "dim_y": 3}, "X_\n__\n__")
    states = [game.act(action).observation.text for action in ("Left", "1", "down", "Down")]
    assert states[:3] == ["X_\n__\n__", "_X\n__\n__", "__\n_X\n__"]
    assert states[3].replace("X", "_") == "__\n__\n_#" and "X" in states[3][:2]


def test_settling_in_the_top_row_loses():
    game = tetris_with({"dim_x": 2, "dim_y": 2}, "X_\n__")
    game.act("Down")
    outcome = game.act("Left")
    assert (outcome.observation.text, outcome.done, outcome.success) == ("#_\n#_", True, False)


def test_each_full_row_pays_and_is_cleared():
    game = Tetris({"dim_x": 2, "dim_y": 3, "box_type": 3})
    next(seed for seed in range(99) if game.start(seed) and game.act("Down").observation.text == "XX\nXX\n__")
    outcome = game.act("Down")
    assert (outcome.observation.text, outcome.reward, outcome.done, outcome.success) == ("__\n__\n__", 19.9, True, True)


async def test_a_wrong_move_of_a_block_costs_an_action_and_the_penalty():
    env = find_env("blocksworld")({"render_mode": "1d", "held_out": 0})
    seed = next(seed for seed in range(999) if env.env.start(seed).text.endswith("[0, 1, 0]\nGoal state:\n[0, 0, 2]"))
    await env.reset(seed)
    moves = "stack them", "(move 1 to 3)", "(move 3 to 1)", "(move 3 to 3)", "(move 4 to 0)", "Move 2 to #", "[3, 2]"
    outcomes = [await env.step(f"</think><answer>{move}</answer>") for move in moves]
    assert [outcome.reward for outcome in outcomes] == pytest.approx([-5.1, -1.1, -1.1, -1.1, -1.1, -1, 10])
    assert "14 actions left" in outcomes[5].observation.text and outcomes[6].success


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("sokoban", {"dim_room": [4, 4]}, r"found no room of dim_room \[4, 4\]"),
        ("sokoban", {"dim_room": [3, 5]}, "set held_out to 0"),
        ("sokoban", {"dimroom": 1}, "did you mean dim_room"),
        ("sokoban", {"enable_think": False}, "did you mean agent_config.enable_think"),
        ("sokoban", {"action_lookup": {0: "Wait"}}, "0 is not one of 1, 2, 3, 4"),
        ("tetris", {"action_lookup": {0: "down"}}, "two actions have the same name"),
        ("tetris", {"box_type": 4}, "box_type"),
        ("blocksworld", {"render_mode": "3d"}, "2d_compact"),
    ],
)
def test_bad_settings_are_refused_before_a_run(name, config, message):
    with pytest.raises(InputError, match=f"task mine: .*{message}"):
        size_of("mine", Task(env=name, config=config))
