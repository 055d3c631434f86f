"""Players that see only what the agent is shown, and that know the games' rules by themselves."""

import re
from collections import deque

from rollmesh.harness.registry import find_env

STEPS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def tagged(*actions):
    return f"<think>so</think><answer>{' || '.join(actions)}</answer>"


def state_in(text):
    return re.search(r"State:\n(.*?)(?:\nYou have |\nReply as |\Z)", text, re.DOTALL)[1]


async def played(name, config, seed, player):
    """The outcomes of an episode in which `player` turns each state into a list of actions."""
    kind = find_env(name)
    env, outcomes = kind(config), []
    observation = await env.reset(seed)
    for _ in range(kind.turn_limit(config)):
        outcomes.append(await env.step(tagged(*player(state_in(observation.text)))))
        if outcomes[-1].done:
            break
        observation = outcomes[-1].observation
    return outcomes


def where(state, symbols):
    return frozenset((y, x) for y, row in enumerate(state.split("\n")) for x, one in enumerate(row) if one in symbols)


def solve_sokoban(state):
    walls, targets, (player,) = where(state, "#"), where(state, "O√S"), where(state, "PS")
    queue, seen = deque([(player, where(state, "X√"), [])]), set()
    while queue:
        (y, x), boxes, path = queue.popleft()
        if boxes == targets:
            return path
        for name, (down, across) in STEPS.items():
            ahead, beyond = (y + down, x + across), (y + 2 * down, x + 2 * across)
            if ahead in walls or (ahead in boxes and (beyond in walls or beyond in boxes)):
                continue
            if (position := (ahead, boxes - {ahead} | {beyond} if ahead in boxes else boxes)) not in seen:
                seen.add(position)
                queue.append((*position, [*path, name]))
    raise AssertionError(f"unsolvable:\n{state}")


def solve_tetris(state):
    """Single cells go to the nearest gap in the bottom row."""
    rows, ((y, x),) = state.split("\n"), where(state, "X")
    shift = min((gap - x for gap, cell in enumerate(rows[-1]) if cell == "_"), key=abs)
    return ["Right" if shift > 0 else "Left"] * abs(shift) + ["Down"] * (len(rows) - 1 - y)


def read_blocks(text, mode):
    """Each block's support."""
    if mode == "text":
        return {
            int(block): int(on or 0) for block, on in re.findall(r"(\d) is on (?:the table|top of Block (\d))", text)
        }
    if mode == "1d":
        return dict(enumerate(map(int, re.findall(r"\d", text)), 1))
    rows = [row for row in text.split("\n") if re.search(r"\d", row)]
    return {
        int(cell): int(rows[y + 1][x]) if y + 1 < len(rows) else 0
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
        if cell.isdigit()
    }


def solve_blocksworld(state, mode="text"):
    """Take down whatever does not stand right, and then build."""
    now, goal = (read_blocks(part, mode) for part in state.split("Goal state:"))

    def right(block):
        return not block or (now[block] == goal[block] and right(now[block]))

    moves = []
    while now != goal:
        clear = [block for block in now if block not in now.values()]
        wrong = [block for block in clear if not right(block)]
        ready = [(block, goal[block]) for block in wrong if goal[block] in (0, *clear) and right(goal[block])]
        block, now[block] = (ready or [(block, 0) for block in wrong if now[block]])[0]
        moves.append(f"(move {block} to {now[block]})")
    return moves
