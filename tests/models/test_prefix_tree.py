from hypothesis import given
from hypothesis import strategies as st

from rollmesh.models.prefix_tree import pack

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=8), min_size=1, max_size=12)


@given(sequences, st.integers(1, 40), st.booleans())
def test_each_token_sees_its_own_sequence_and_nothing_else(rows, budget, branching):
    trees = pack(rows, budget, branching)
    assert sorted(index for tree in trees for index in tree.paths) == list(range(len(rows)))
    for tree in trees:
        assert len(tree) <= max(budget, *map(len, rows))
        assert branching or tree.depths.tolist() == list(range(len(tree)))
        for index, path in tree.paths.items():
            for depth, node in enumerate(path):
                seen = [tree.tokens[other] for other in range(node + 1) if node < tree.ends[other]]
                assert (seen, tree.depths[node]) == (rows[index][: depth + 1], depth)


@given(sequences)
def test_with_room_each_prefix_is_one_node(rows):
    (tree,) = pack(rows, budget=1000)
    assert len(tree) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def test_a_cut_falls_between_groups():
    rows = [[group] * 10 + [member] * 2 for group in (1, 2) for member in range(3, 7)]
    assert [sorted(tree.paths) for tree in pack(rows, budget=32)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
