import shutil
import subprocess

import pytest

from tests.support.commands import BIN, ROOT, run


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_shadows_nothing(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    install = [BIN / "uv", "pip", "install", "--python", BIN / "python", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True, capture_output=True)

    files = [
        path
        for folder in ["rollmesh", "actors", "cluster", "configs", "jobs", "serve"]
        for path in (ROOT / folder).rglob("*")
    ]
    expected = {
        str(path.relative_to(ROOT)).removeprefix("rollmesh/") for path in files if path.suffix in (".py", ".yaml")
    }
    assert expected <= {str(path.relative_to(site / "rollmesh")) for path in (site / "rollmesh").rglob("*")}
    assert [path.parent.name for path in site.glob("*/__init__.py")] == ["rollmesh"]
    code = "import rollmesh.jobs.cli as cli; print(cli.__file__, flush=True); cli.main(['train', '--print-config'])"
    output = run("python", "-c", code, cwd=tmp_path, PYTHONPATH=str(site))
    assert output.startswith(str(site)) and "env: maze" in output
