"""What reaches the terminal."""

import io
import logging
import unicodedata

import pytest

from rollmesh.utils.console import Console, printable

METRICS = {"train/reward_mean": 0.5, "train/success_rate": 0.25, "rollout/faults": 2, "rollout/dropped": 0}


def test_no_control_character_but_tab_and_newline_is_printable():
    shown = printable("".join(map(chr, range(0x10000))))
    assert [character for character in shown if unicodedata.category(character) in ("Cc", "Cs")] == ["\t", "\n"]


def test_windows_line_ends_are_line_ends():
    assert printable("one\r\ntwo\rthree") == "one\ntwo\ufffdthree"


@pytest.mark.parametrize(("method", "head"), [(Console.say, ""), (Console.warn, "warning: ")])
def test_text_is_neither_escape_codes_nor_markup(caplog, method, head):
    with caplog.at_level("INFO", "rollmesh"):
        method(Console(out := io.StringIO()), "\x1b[2J[bold]é[/red] :smile: %s")
    assert out.getvalue() == f"{head}\ufffd[2J[bold]é[/red] :smile: %s\n"
    assert not any("\x1b" in message for message in caplog.messages)


def test_a_warning_is_printed_once_before_there_is_a_log_file(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("rollmesh"), "propagate", False)  # past pytest's handlers
    monkeypatch.setattr(logging.getLogger("rollmesh"), "handlers", [])
    Console().warn("careful")
    assert tuple(capsys.readouterr()) == ("warning: careful\n", "")


@pytest.mark.parametrize(
    ("figures", "text"), [(True, "step  3/20  reward 0.500  success  25%  faults 2\n"), (False, "")]
)
def test_a_step_is_one_plain_line_when_output_is_no_terminal(figures, text):
    console = Console(out := io.StringIO(), figures)
    with console.progress(2, 20):
        console.step(3, 20, METRICS)
    assert out.getvalue() == text


def test_an_evaluation_shows_pass_at_powers_of_two_and_at_n():
    metrics = {
        "episodes": 5,
        "faults": 0,
        "dropped": 0,
        "success_rate": 0.1,
        **{f"pass@{k}": k / 10 for k in range(1, 6)},
    }
    Console(out := io.StringIO()).evaluation(0, "a", {f"eval/a/{key}": value for key, value in metrics.items()})
    assert (
        out.getvalue() == "eval a at step 0  episodes 5  success 10%  pass@1 10%  pass@2 20%  pass@4 40%  pass@5 50%\n"
    )
