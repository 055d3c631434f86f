"""Seconds from the default `rollmesh train` to each line that it prints, up to its first step; and of `--help`.

Run it from the checkout's root, as `python -m benchmarks.start [ENGINE ...]`, with the model already downloaded.
The engine `local` stands for `cluster.local=true`.
"""

import statistics
import subprocess
import sys
import tempfile
import time

from tests.support.terminal import ROLLMESH


def help_seconds() -> float:
    started = time.monotonic()
    subprocess.run([ROLLMESH, "--help"], check=True, capture_output=True)
    return time.monotonic() - started


def first_step(engine: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        setting = "cluster.local=true" if engine == "local" else f"engine.name={engine}"
        command = [ROLLMESH, "train", setting, f"run.dir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                print(f"{engine} {time.monotonic() - started:5.1f} s  {line.rstrip():.80}", flush=True)
                if line.startswith("step"):
                    process.kill()
                    return
    sys.exit(f"the run on {engine} ended before its first step")


if __name__ == "__main__":
    print(f"--help: median {statistics.median(help_seconds() for _ in range(5)):.2f} s of 5", flush=True)
    for name in sys.argv[1:] or ["local", "transformers", "vllm"]:
        first_step(name)
