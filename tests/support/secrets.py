"""Secrets to plant in a task's config, and a search for them."""

PLANTED = "planted-s3cret"
CONFIG = {"api_key": f"{PLANTED}-key", "url": f"http://me:{PLANTED}-password@vm.test/?token={PLANTED}-token"}


def leaks(folder):
    """The files anywhere in the folder that hold a planted secret."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path.relative_to(folder)) for path in files if PLANTED.encode() in path.read_bytes()]
