import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.shapes import group
from rollmesh.learner.rounds import duration, lay_out
from rollmesh.models.prefix_tree import Tree
from rollmesh.models.rows import Rows
from rollmesh.models.trunks import with_trunks


@st.composite
def related(draw):
    rows = [[]]
    for _ in range(draw(st.integers(1, 16))):
        parent = draw(st.sampled_from(rows))
        start = parent[: len(parent) - draw(st.integers(0, min(len(parent), 6)))]
        rows.append(start + draw(st.lists(st.integers(0, 3), min_size=1, max_size=10)))
    return rows[1:]


@given(related(), st.integers(1, 40))
def test_each_token_is_computed_in_one_pass_and_sees_its_own_sequence_alone(rows, budget):
    computed, limit = [], max(budget, *map(len, rows))
    for passes in with_trunks(Rows.of(rows), budget):
        first, *branches = trees = [Tree.of(part, rows.__getitem__) for part in passes]
        assert len(first) <= limit and first.cached == 0
        for branch in branches:
            assert len(first) + len(branch) <= 1.25 * limit
            assert branch.tokens[: branch.cached].tolist() == first.tokens[: branch.cached].tolist()
            assert first.depths.tolist() == list(range(len(first)))
        for tree in trees:
            for index, path in tree.paths.items():
                for depth, node in enumerate(path):
                    seen = [tree.tokens[other] for other in range(node + 1) if node < tree.ends[other]]
                    assert (seen, tree.depths[node]) == (rows[index][: depth + 1], depth)
                    computed += [(index, depth)] if node >= tree.cached else []
    assert sorted(computed) == [(index, depth) for index, row in enumerate(rows) for depth in range(len(row))]


def rows_of(groups, **shape):
    draw = random.Random(0)
    return Rows.of(sample.inputs for _ in range(groups) for sample in group(draw, opening=(1,) * 5, **shape))


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ({"prompt": 250, "reply": 16, "turns": 3}, 1.01),
        ({"prompt": 600, "reply": 600}, 1.01),
        ({"prompt": 100, "reply": 90, "turns": 20, "observed": 90, "rewritten": 10}, 1.03),
    ],
)
def test_a_prefix_is_paid_once_beyond_the_budget(shape, most):
    rows = rows_of(2, **shape)
    assert sum(part.nodes for passes in with_trunks(rows, 768) for part in passes) < most * rows.nodes
    assert sum(part.nodes for part in rows.cut(768)) > 1.2 * rows.nodes


def test_a_short_prompt_is_not_worth_a_pass():
    assert {len(passes) for passes in with_trunks(rows_of(2, prompt=20, reply=128), 768)} == {1}


def test_trees_are_made_smaller_where_a_worker_would_have_none_in_the_last_round():
    rows = rows_of(9, prompt=4, reply=90)
    rounds = lay_out(rows, 768, workers=8, branching=True, trunks=True)
    assert len(trees := rows.cut(768)) == 9
    assert duration(rounds) < 1.6 * trees[0].cost  # in place of two whole trees
