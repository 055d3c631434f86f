"""`rollmesh plan` against measured peaks, on a GPU that is capped as a smaller card."""

from benchmarks.gpu_checks.rows import Row, attempt
from benchmarks.plan_vs_measured import LIMIT, compare
from rollmesh.sizing.hardware import GIB
from rollmesh.sizing.sampler import CONTEXT


def memory_row(name: str, folder: str, settings: list[str], tokens: int, cap_gib: int) -> Row:
    what = f"Plan against the peak: {name}, {tokens} tokens, under {cap_gib} GiB"

    def row() -> Row:
        counted, measured = compare(folder, settings, tokens, cap_gib * GIB - CONTEXT)
        error = counted / measured - 1
        found = f"{counted / GIB:.2f} GiB counted, {measured / GIB:.2f} measured: {error:+.1%}"
        return Row(what, found, abs(error) <= LIMIT)

    return attempt(what, row)
