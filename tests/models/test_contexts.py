import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.models.contexts import compacted, linked_contexts
from rollmesh.types import Call, contexts_of

ids = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@st.composite
def conversations(draw):
    calls = []
    for number in range(draw(st.integers(1, 8))):
        parent = draw(st.integers(0, number - 1)) if number else None
        most = calls[parent].shared + len(calls[parent].prompt + calls[parent].sampled) if number else 0
        calls.append(Call(parent, draw(st.integers(0, most)), draw(ids), draw(ids), (), 0, 1.0))
    return calls


@given(conversations())
def test_a_context_stands_for_its_tuple(calls):
    expected = list(contexts_of(calls))
    for found in linked_contexts(calls), compacted(expected), pickle.loads(pickle.dumps(linked_contexts(calls))):
        assert found == expected and sorted(found) == sorted(expected) and set(found) == set(expected)
        for context, plain in zip(found, expected, strict=True):
            assert (len(context), np.asarray(context).tolist(), repr(context)) == (len(plain), list(plain), repr(plain))
            assert (context[-1], context[1:], (7,) + context + (8,)) == (plain[-1], plain[1:], (7, *plain, 8))  # noqa: RUF005


def test_ten_times_the_turns_take_ten_times_the_bytes():
    def size(turns):
        calls = [Call(n - 1 if n else None, 300 * n, (n,) * 280, (1,) * 20, (), 0, 1.0) for n in range(turns)]
        return np.array([len(pickle.dumps(one)) for one in (linked_contexts(calls), compacted(contexts_of(calls)))])

    assert all(size(100) < 11 * size(10))
