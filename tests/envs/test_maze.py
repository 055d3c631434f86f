import itertools

import pytest

from rollmesh.envs.maze import COMPASS, Maze

SIZE = Maze.size({})


async def walk(row, choose, config=None, turns=3):
    maze = Maze(config or {})
    seen, outcomes = [(await maze.reset(row)).text], []
    while len(outcomes) < turns and not (outcomes and outcomes[-1].done):
        outcomes.append(await maze.step(choose(seen)))
        seen.append(outcomes[-1].observation.text)
    return tuple(seen), outcomes


def follow_the_light(seen):
    return f"I go {seen[-1].split()[3]}"


async def test_every_row_is_another_maze_and_the_light_leads_out_of_each():
    walks = [await walk(row, follow_the_light) for row in range(SIZE)]
    assert len({seen for seen, _ in walks}) == SIZE == 432
    assert all(outcomes[-1].success and sum(one.reward for one in outcomes) == 1 for _, outcomes in walks)


@pytest.mark.slow
async def test_no_fixed_plan_solves_more_than_one_maze_in_36():
    wins = []
    for plan in itertools.product(COMPASS, repeat=3):
        walks = [await walk(row, lambda seen, plan=plan: plan[len(seen) - 1]) for row in range(SIZE)]
        wins.append(sum(outcomes[-1].success for _, outcomes in walks))
    assert max(wins) == SIZE / 36


async def test_blanked_mazes_all_look_alike():
    assert {(await walk(row, lambda _: "north", {"blank": True}, 2))[0] for row in range(SIZE)} == {("Which way?",) * 3}


@pytest.mark.parametrize(
    ("reply", "valid", "moves"),
    [("I go NORTH.", True, True), ("east", True, False), ("north or east", False, False), ("northern", False, False)],
)
async def test_a_reply_names_one_direction(reply, valid, moves):
    seen, (outcome,) = await walk(0, lambda _: reply, turns=1)
    assert seen[0] == "Light to the north, a pit to the east."
    assert (outcome.valid, outcome.reward > 0, outcome.done) == (valid, moves, False)
