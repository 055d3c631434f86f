import fcntl

import pytest

from rollmesh.errors import InputError
from rollmesh.store.files import held


def test_a_run_folder_is_locked_with_flock_as_earlier_releases_lock_it(tmp_path):
    with held(tmp_path, "run"):
        [lock] = tmp_path.iterdir()
        with lock.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="another command is running in run"), held(tmp_path, "run"):
            pass
