"""The best policy that ignores the board, on the rooms of a Sokoban evaluation.

It tries every sequence of actions that the agent's limits allow, so the result is exact, and chosen with hindsight on
these very rooms. Mixing sequences at random cannot beat the best of them. The time grows as 4 to the power of the
number of actions.

    python benchmarks/sokoban_blind.py --config sokoban_small [key=value ...]
"""

import argparse

import numpy as np

from rollmesh.config import load_config
from rollmesh.envs.text.sokoban_rooms import DIRECTIONS, Room
from rollmesh.harness.registry import find_env
from rollmesh.rollout.schedule import Schedule

SOLVED = 0  # the number of the one position that stands for every solved room


def best_sequence(rooms: list[Room], length: int) -> tuple[int, tuple[int, ...]]:
    """How many of the rooms one sequence can solve, and such a sequence."""
    numbers = {room: number for number, room in enumerate(dict.fromkeys(rooms), 1)}
    positions, rows = list(numbers), [[SOLVED] * len(DIRECTIONS)]
    for room in positions:  # the list grows until it holds every position that can be reached
        following = [room.after(action) for action in DIRECTIONS]
        for other in following:
            if not other.solved and other not in numbers:
                positions.append(other)
                numbers[other] = len(positions)
        rows.append([SOLVED if other.solved else numbers[other] for other in following])
    tables = dict(zip(DIRECTIONS, np.array(rows).T.copy(), strict=True))

    def search(now: np.ndarray, taken: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        if len(taken) == length:
            return len(now) - np.count_nonzero(now), taken
        return max(search(table[now], (*taken, action)) for action, table in tables.items())

    return search(np.array([numbers[room] for room in rooms]), ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.overrides, training=False)
    specs = Schedule(config, {}).evaluation()
    for name in (entry.task for entry in config.data.eval if config.tasks[entry.task].env == "sokoban"):
        game, rooms = find_env("sokoban")(config.tasks[name].config).env, []
        for spec in (spec for spec in specs if spec.task == name):
            game.start(spec.item)
            rooms.append(game.room)
        solved, sequence = best_sequence(rooms, min(game.action_budget, game.settings.max_steps))
        print(
            f"{name}: {solved} of {len(rooms)} episodes ({solved / len(rooms):.1%}) on {len(set(rooms))} different "
            f"rooms, by {', '.join(game.settings.actions[action] for action in sequence)}"
        )


if __name__ == "__main__":
    main()
