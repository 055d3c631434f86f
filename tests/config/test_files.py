"""Config and task files as people save them, and as nobody should."""

import time

import pytest

from rollmesh.config import load_config
from rollmesh.errors import InputError

TASKS = """\
sums:
  agent_type: gsm8kAgent
  agent_config: &agent
    format_penalty: -1e-1
    prompt: |
      Zoë pays ${price}; ${oc.env:HOME} is text.
      Go on.
more:
  agent_type: gsm8kAgent
  agent_config: {<<: *agent, max_turns: 2}
"""
NESTED = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGED = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
KEYS = [f"k{n}" for n in range(3000)]
WIDE = f"a: &a {{{': 1, '.join(KEYS)}: 1}}\nb: &b {{{': *a, '.join(KEYS)}: *a}}\nc: *b\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_task_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "agents.yaml").write_bytes(f"\n{TASKS}\n  \n".replace("\n", newline).encode(encoding))
    assert load_config(overrides=[f"tasks={path}"]).tasks["more"].config["agent_config"] == {
        "format_penalty": -0.1,
        "prompt": "Zoë pays ${price}; ${oc.env:HOME} is text.\nGo on.\n",
        "max_turns": 2,
    }


REFUSED = {
    "nested aliases": (NESTED, r"line \d+: aliases such as \*a\d+ expand too far"),
    "merged aliases": (MERGED, r"line \d+: aliases"),
    "wide aliases": (WIDE, "line 2: aliases"),
    "a long text repeated": (f"a: &a {'x' * 200_000}\nb: [{'*a, ' * 300}]", "line 2: aliases"),
    "an alias in itself": ("a: &a [*a]", "line 1: aliases"),
    "too large": ("# padding\n" * 500_000, "the file is larger than 4 MiB"),
    "too deep": ("a: " + "[" * 5000 + "]" * 5000, "line 1: "),
    "8-bit text": (TASKS.encode("cp1252"), r"line 6: byte \d+ is not text in UTF-8"),
    "a control character": ("a: é\nb: \x1b[32m", r"line 2: YAML does not allow the control character '\\x1b'"),
    "a Windows path": ('a: 1\nb: "C:\\data"', "line 2: in double quotes a backslash starts an escape"),
    "a Windows home": ('b: "C:\\Users"', "line 1: in double quotes a backslash starts an escape"),
    "an open quote": ('a: 1\nb: "text\nc: 2\n', "line 2: a quote is not closed"),
    "two documents": ("a: 1\n---\nb: 2", "line 2: --- starts a second document"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_is_refused_quickly_with_its_line_and_cause(tmp_path, case):
    content, message = REFUSED[case]
    (path := tmp_path / "agents.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    started = time.process_time()
    with pytest.raises(InputError, match=rf"agents\.yaml: {message}"):
        load_config(overrides=[f"tasks={path}"])
    assert time.process_time() - started < 2
