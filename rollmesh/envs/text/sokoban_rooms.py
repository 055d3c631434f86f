"""Makes Sokoban rooms by playing backwards from the solution, so that each can be solved in a known number of moves."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

Cell = tuple[int, int]
"""Row and column."""

DIRECTIONS: dict[int, Cell] = {1: (-1, 0), 2: (1, 0), 3: (0, -1), 4: (0, 1)}
_TURN_CHANCE = 0.35
_BEAM = 48  # positions kept at each depth; with one box that is as good as all of them

_Position = tuple[Cell, tuple[Cell, ...]]  # the player and the sorted boxes


@dataclass(frozen=True)
class Room:
    size: tuple[int, int]
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    def after(self, action: int) -> "Room":
        ahead = _beside(self.player, DIRECTIONS[action])
        if ahead not in self.boxes:
            return replace(self, player=ahead) if ahead in self.floor else self
        beyond = _beside(ahead, DIRECTIONS[action])
        if beyond not in self.floor or beyond in self.boxes:
            return self
        return replace(self, player=ahead, boxes=self.boxes - {ahead} | {beyond})

    def cells(self) -> list[list[int]]:
        """By the numbers of `grid_lookup`."""
        return [[self._cell((row, column)) for column in range(self.size[1])] for row in range(self.size[0])]

    def _cell(self, cell: Cell) -> int:
        on_target = cell in self.targets
        if cell == self.player:
            return 6 if on_target else 5
        if cell in self.boxes:
            return 3 if on_target else 4
        return 2 if on_target else int(cell in self.floor)


def try_room(
    size: tuple[int, int], boxes: int, moves: int, rng: random.Random, suits: Callable[[object], bool]
) -> Room | None:
    """A room with no box on a target, and a solution of at most `moves`. None if this attempt finds none.

    `suits` is asked about walls and targets alone, so that no move in a training room leads to a held-out position.
    """
    floor = _carve(size, rng)
    cells = sorted(floor)
    reachable = [cell for cell in cells if any({_beside(cell, d), _beside(cell, d, 2)} <= floor for d in _STEPS)]
    if len(reachable) < boxes:
        return None
    targets = tuple(sorted(rng.sample(reachable, boxes)))
    if not suits((size, cells, targets)) or not (start := _pull_apart(floor, targets, moves, rng)):
        return None
    return Room(size, floor, frozenset(targets), frozenset(start[1]), start[0])


_STEPS = tuple(DIRECTIONS.values())


def _beside(cell: Cell, direction: Cell, times: int = 1) -> Cell:
    return cell[0] + times * direction[0], cell[1] + times * direction[1]


def _carve(size: tuple[int, int], rng: random.Random) -> frozenset[Cell]:
    """A random walk inside the outer wall, which clears its own cell and two beside it at each step."""

    def inside(cell: Cell) -> Cell:
        return min(max(cell[0], 1), size[0] - 2), min(max(cell[1], 1), size[1] - 2)

    here, direction = (rng.randint(1, size[0] - 2), rng.randint(1, size[1] - 2)), rng.choice(_STEPS)
    floor = set()
    for _ in range(int(1.7 * sum(size))):
        if rng.random() < _TURN_CHANCE:
            direction = rng.choice(_STEPS)
        here = inside(_beside(here, direction))
        floor |= {here, *(inside(_beside(here, side)) for side in rng.choices(_STEPS, k=2))}
    return frozenset(floor)


def _pull_apart(floor: frozenset[Cell], targets: tuple[Cell, ...], moves: int, rng: random.Random) -> _Position | None:
    """Of the positions within `moves` of the solution, one whose boxes lie farthest from the targets."""
    away = {cell: min(abs(cell[0] - row) + abs(cell[1] - column) for row, column in targets) for cell in floor}

    def spread(position: _Position) -> tuple[int, int]:
        distances = [away[box] for box in position[1]]
        return sum(map(bool, distances)), sum(distances)

    layer = [(cell, targets) for cell in sorted(floor) if away[cell] == 1]
    seen, found = set(layer), []
    for _ in range(moves):
        earlier = dict.fromkeys(before for position in layer for before in _before(position, floor))
        if not (layer := [position for position in earlier if position not in seen]):
            break
        seen.update(layer)
        rng.shuffle(layer)
        layer = sorted(layer, key=spread, reverse=True)[:_BEAM]
        found += layer
    rng.shuffle(found)
    best = max(found, key=spread, default=None)
    return best if best and spread(best)[0] == len(targets) else None


def _before(position: _Position, floor: frozenset[Cell]) -> Iterator[_Position]:
    """Every position from which one move leads to this one."""
    player, boxes = position
    for direction in _STEPS:
        if (back := _beside(player, direction, -1)) in floor and back not in boxes:
            yield back, boxes
            if (pushed := _beside(player, direction)) in boxes:
                yield back, tuple(sorted(player if box == pushed else box for box in boxes))
