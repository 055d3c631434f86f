"""One W&B run for a run folder, however often that is resumed.

W&B's own step only ever rises, and a row that it has cannot be added to. So ours is a figure like any other, which
the charts take as their x axis. The `spent/` figures go with every row, so that a chart may take one of them.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rollmesh.errors import RunError
from rollmesh.loggers.cursor import Mark, UploadCursor
from rollmesh.loggers.follow import Entry
from rollmesh.loggers.job import Job, Unreachable
from rollmesh.store.files import read_versioned

# Beside the figures, W&B would send crash reports, the command line, the console, git's state and facts about the
# host, for which it also asks Kubernetes and a cloud's metadata service.
_QUIET_VARIABLES = {"WANDB_ERROR_REPORTING": "false", "WANDB_DOCKER": "", "WANDB_SILENT": "true"}
_QUIET_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_CATCH_UP = "After that, the same `rollmesh train` sends what W&B lacks, even of a finished run"


class WandB:
    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, Path(job.folder)
        self._cursor = UploadCursor.read(self._folder)
        for name, value in _QUIET_VARIABLES.items():
            os.environ.setdefault(name, value)
        try:
            import wandb
        except ImportError:
            raise RunError(f"it is not installed. Run `pip install 'rollmesh[wandb]'`. {_CATCH_UP}") from None
        self._wandb = wandb

    def open(self) -> tuple[Mark, str]:
        job, wandb, variables = self._job, self._wandb, os.environ
        try:
            run = self._run = wandb.init(
                id=self._cursor.id,
                resume="allow",
                project=job.project or variables.get("WANDB_PROJECT") or "rollmesh",
                name=job.name,
                group=job.group,
                job_type=job.kind,
                dir=variables.get("WANDB_DIR") or self._folder / "logs",
                config=yaml.safe_load((self._folder / "config.yaml").read_bytes()),
                allow_val_change=True,
                settings=wandb.Settings(**_QUIET_SETTINGS),
            )
        except wandb.errors.CommError as error:
            if not (isinstance(error, wandb.errors.AuthenticationError) or "returned error 401" in str(error)):
                raise Unreachable(str(error).partition("\n")[0]) from None
            raise RunError(f"its key was refused ({error}). Run `wandb login`. {_CATCH_UP}") from None
        except wandb.errors.UsageError as error:
            raise RunError(f"{error} {_CATCH_UP}") from None
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        place = "nowhere" if run.disabled else "offline" if run.offline else run.url
        self._service = f"{place} {run.project}"
        sent = self._cursor.confirmed(self._folder, self._service)
        if run.offline:
            return sent, f"offline; send it with `wandb sync {run.settings.sync_dir}`"
        # After a lost host or a failed upload only the service knows what it has, though not of which keys.
        attempt, step = run.summary.get("attempt"), run.summary.get("step")
        arrived = self._cursor.still_valid(attempt, Mark(step, 0)) if attempt and isinstance(step, int) else Mark()
        return sent if sent.step == arrived.step else arrived, str(place)

    def write(self, entry: Entry) -> None:
        tables = {f"episodes/{side}": self._table(entry.step, episodes) for side, episodes in entry.samples.items()}
        axes = {"step": entry.step} | {f"spent/{name}": cost for name, cost in entry.spent.items()}
        self._run.log({**axes, "attempt": self._cursor.attempt, **entry.figures, **tables})

    def close(self, sent: Mark) -> None:
        summary = {}
        with suppress(OSError, ValueError):
            summary = read_versioned(self._folder / "summary.json")
        diagnoses = [diagnosis["name"] for diagnosis in summary.get("diagnoses", ())]
        self._run.summary.update({"status": summary.get("status"), "diagnoses": diagnoses})
        self._run.finish(exit_code=0 if summary.get("status") in ("finished", "stopped") else 1)
        self._cursor.confirm(self._folder, self._service, sent)

    def _table(self, step: int, episodes: list[dict[str, Any]]) -> Any:
        names = sorted({name for episode in episodes for name in episode["components"]})
        rows = []
        for episode in episodes:
            row = {"step": step, **episode, "last_image": self._image(episode["last_image"])}
            components = row.pop("components")
            rows.append(row | {f"reward/{name}": components.get(name) for name in names})
        return self._wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])

    def _image(self, digest: str | None) -> Any:
        path = self._folder / "images" / f"{digest}.png"
        return self._wandb.Image(str(path)) if digest and path.exists() else None
