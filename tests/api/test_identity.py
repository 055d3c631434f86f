from rollmesh.api import identity
from rollmesh.config import load_config


def folder(*settings):
    return identity.with_folder(load_config([], ["tasks.mine.env=maze", *settings])).run.dir


def test_a_key_that_a_release_adds_leaves_a_run_in_its_folder(monkeypatch):
    before, dump = folder("optim.lr=1e-4"), identity.dump_config
    monkeypatch.setattr(identity, "dump_config", lambda config: dump(config).replace("\noptim:", "\noptim:\n  new: 1"))
    assert folder("optim.lr=1e-4") == before != folder() != folder("tasks.mine.max_turns=4")
