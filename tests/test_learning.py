import pytest

from tests.support.commands import rows_of, run, summary_of


@pytest.mark.slow
@pytest.mark.extended
def test_the_default_run_learns(tmp_path, monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    output = run("rollmesh", "train", "engine.name=transformers", f"run.dir={tmp_path}/run", "run.steps=8")
    first, *_, last = rows = rows_of(tmp_path / "run")
    assert first["eval/maze/success_rate"] < 0.35 and last["eval/maze/success_rate"] > 0.85
    assert max(row["train/logprob_gap"] for row in rows[1:]) < 1e-3
    assert summary_of(tmp_path / "run")["diagnoses"] == [] and "warning" not in output
