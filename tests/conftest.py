import gc
import os
import signal
import tempfile

import pytest
import torch
from hypothesis import settings

from rollmesh.utils import tracing
from rollmesh.utils.process_tuning import use_cores
from tests.support.models import make_model
from tests.support.vision import KINDS, make_vision_model

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
_ARROW_FILES = tempfile.TemporaryDirectory(prefix="datasets-")
os.environ["HF_DATASETS_CACHE"] = _ARROW_FILES.name  # read on import
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # tiny models gain nothing from threads
use_cores(1, oversubscribed=True)  # nor do those of child processes
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    """A collection that goes through all of torch and Ray stops the process for longer than some tests' deadlines."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with tied embeddings."""
    return make_model(tmp_path_factory.mktemp("tiny"))


_FURTHER_KINDS = [pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.extended]) for kind in KINDS[2:]]


@pytest.fixture(scope="session", params=[*KINDS[:2], *_FURTHER_KINDS])
def seeing(request, tmp_path_factory):
    """The folder of a tiny vision model of each kind."""
    return make_vision_model(tmp_path_factory.mktemp("seeing"), request.param)


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    """A test that makes a part of the mesh in this process would leave it tracing."""
    monkeypatch.setattr(tracing, "_process", None)
    tracing.drain()


@pytest.fixture(scope="session", autouse=True)
def private_host(tmp_path_factory):
    """Tests join no cluster that runs on this host, take none of its machine locks and fill none of its caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        patch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("ROLLMESH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
