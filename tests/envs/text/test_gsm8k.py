import random
import re
import time
from fractions import Fraction

import pytest

from rollmesh.envs.text.gsm8k import Settings, problems_of
from rollmesh.envs.text.gsm8k_numbers import last_number
from rollmesh.errors import InputError
from tests.support.data_tasks import play, sample, wins, write_lines


@pytest.mark.slow
async def test_a_solver_wins_and_guessing_loses():
    rows = sample("gsm8k.jsonl")

    def solver(text):
        (row,) = [row for row in rows if row["question"] in text]
        yield str(eval(re.findall("<<(.*)=", row["answer"])[-1]))  # does the last sum, and never sees the gold

    def guesser(text):
        chance = random.Random(text)
        while True:
            yield str(chance.randint(-20, 200))

    assert await wins("gsm8k", solver) == 100
    assert await wins("gsm8k", guesser) < 10


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("1,234,567.", "1234567"),
        ("It is -$1,200.50 in all", "-1200.5"),
        ("\u22127", "-7"),
        ("18.00 dollars", "18"),
        (".5", "0.5"),
        ("so...5", "5"),
        ("10-3", "3"),
        ("4 - 9 = -5", "-5"),
        ("1,2,3", "3"),
        ("3/4", "0.75"),
        (r"\frac{3}{4}", "0.75"),
        ("1e-6", "0.000001"),
        ("25%", "25"),
        ("12 m^2", "12"),
        ("12 m²", "12"),
        (r"\boxed{1{,}000} after 3 steps", "1000"),
        ("none", None),
        ("1/0", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_reply_is_read_as_a_number(reply, number):
    assert last_number(reply) == (number and Fraction(number))


def test_a_long_reply_is_read_quickly():
    started = time.process_time()
    for piece in ("1", "1,000", "-", "1/", r"\frac{1", "."):
        last_number(piece * 20_000)
    assert time.process_time() - started < 2


def golds(tmp_path, delimiter, cells, **config):
    (path := tmp_path / "a.csv").write_text(
        f"question{delimiter}answer\n" + "".join(f'q{delimiter}"{cell}"\n' for cell in cells)
    )
    return [float(problem.answer) for problem in problems_of(Settings(dataset_path=str(path), **config))]


@pytest.mark.parametrize(
    ("delimiter", "cells", "config", "values"),
    [
        (",", ["1,234", "$5", "1e-6", "(3)", "1 000", "1/4", "7%"], {}, [1234, 5, 1e-6, -3, 1000, 0.25, 7]),
        (";", ["5 - 2\n#### 1,234", "#### -2.5"], {}, [1234, -2.5]),
        (";", ["2,5", "1,234", "1.234"], {}, [2.5, 1.234, 1234]),
        (";", ["2.5", "1,234"], {}, [2.5, 1234]),
        (";", ["1,234"], {"decimal": ","}, [1.234]),
    ],
)
def test_gold_answers_as_people_write_them(tmp_path, delimiter, cells, config, values):
    assert golds(tmp_path, delimiter, cells, **config) == values


@pytest.mark.parametrize(
    ("delimiter", "cells", "message"),
    [
        (";", ["7", "1,234"], "line 3: the answer 1,234 may mean 1.234 or 1234. Set decimal"),
        (",", ["2,5", "2.5", "1.234"], "line 4: the answer 1.234 may mean"),
        (",", ["#### many"], "line 2: the answer 'many' is not a number"),
        (",", ["2 and 2 make 4"], "line 2: .* write #### and the number"),
    ],
)
def test_a_doubtful_gold_answer_is_refused(tmp_path, delimiter, cells, message):
    with pytest.raises(InputError, match=rf"a\.csv: {message}"):
        golds(tmp_path, delimiter, cells)


@pytest.mark.parametrize("agent", [{}, {"use_custom_prompt": True, "use_think_answer_token": False}])
async def test_a_wrong_answer_gets_a_retry_and_the_reward_counts(tmp_path, agent):
    path = write_lines(tmp_path / "a.json", [{"question": "Is ${x} text?", "answer": "#### -1,250.5"}])
    answers = ["1250.5", "no idea", "-1250.50"]
    opening, outcomes = await play("gsm8k", 0, answers, dataset_path=path, agent_config=agent)
    assert "Is ${x} text?" in opening
    assert [(one.reward, one.valid, one.done, one.success) for one in outcomes] == [
        (-0.1, True, False, False),
        (-0.2, False, False, False),
        (10, True, True, True),
    ]


async def test_max_steps_limits_the_attempts():
    _, outcomes = await play("gsm8k", 0, ["-999"] * 5, max_steps=2, agent_config={"max_turns": 5})
    assert [one.done for one in outcomes] == [False, True]
