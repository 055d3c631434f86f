"""One coverage-guided fuzzing pass over each parser, with Atheris (`uv pip install atheris`).

Run it from the checkout's root, as `python -m benchmarks.fuzz [PARSER]...`. It exits with 1 if it found a failure.
"""

import argparse
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path

import atheris

from benchmarks.report import reported, say

with atheris.instrument_imports(include=["rollmesh"]):
    from tests.support.parsers import AWKWARD, PARSERS

HANG_SECONDS = 20


def fuzz(name: str, folder: Path, options: argparse.Namespace) -> None:
    """In a process of its own, which libFuzzer ends. It goes on after a failure, and keeps the shortest of a kind."""
    parser, corpus = PARSERS[name], folder / "corpus"
    corpus.mkdir(parents=True)
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    for number, sample in enumerate(parser.samples):
        (corpus / str(number)).write_text(sample, encoding="utf-8")
        for index, piece in enumerate(one for one in AWKWARD if len(one) > 64):  # too long for a dictionary
            for at, word in enumerate(re.finditer(r'"\w*"|\d+', sample)):
                mangled = sample[: word.start()] + piece + sample[word.end() :]
                (corpus / f"{number}-{index}-{at}").write_text(mangled, encoding="utf-8")
    words = (piece.encode() for piece in (*AWKWARD, *parser.pieces) if len(piece) <= 64)
    Path("words").write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in words))

    def attempt(data: bytes) -> None:
        try:
            parser.run(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "/rollmesh/" in frame.filename] or frames
            path = Path(f"failure-{type(error).__name__}-{Path(own[-1].filename).stem}-{own[-1].lineno}")
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)

    limits = [f"-max_total_time={options.seconds}", f"-timeout={HANG_SECONDS}", "-max_len=12000"]
    atheris.Setup(
        [name, "corpus", "-dict=words", f"-seed={options.seed + 1}", "-artifact_prefix=failure-", *limits], attempt
    )
    atheris.Fuzz()


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    arguments.add_argument("--seconds", type=int, default=5, help="for each parser")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    if unknown := set(options.parsers) - set(PARSERS):
        arguments.error(f"no parser is named {min(unknown)}")
    inputs = failures = 0
    with reported("fuzz-") as root:
        for name in options.parsers or PARSERS:
            child = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, root / name, options))
            child.start()
            child.join()
            done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", (root / name / "log").read_text(errors="replace"))
            say(
                f"{name:22} " + (f"{int(done[1]):8,} inputs {done[2]:>5} edges" if done else "did not end; see its log")
            )
            for path in (found := sorted((root / name).glob("failure-*"))):
                say(f"  {path.name}: {path.read_bytes()!r:.150}")
            inputs, failures = inputs + int(done[1] if done else 0), failures + (len(found) or not done)
    say(f"{inputs:,} inputs, {failures} failure(s)")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
