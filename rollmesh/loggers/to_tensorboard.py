"""Event files for TensorBoard, in the run's `tensorboard` folder."""

import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import text

from rollmesh.loggers.cursor import Mark
from rollmesh.loggers.follow import Entry
from rollmesh.loggers.job import Job


class TensorBoard:
    """Each command writes the whole history anew, so that no reader meets a step that was done again."""

    def __init__(self, job: Job) -> None:
        self._folder = Path(job.folder) / "tensorboard"

    def open(self) -> tuple[Mark, str]:
        self._folder.mkdir(exist_ok=True)
        for earlier in self._folder.glob("events.out.tfevents.*.rollmesh"):
            earlier.unlink()
        # SummaryWriter would rename pass@k, and queue events where a kill loses them.
        self._writer = EventsWriter(str(self._folder / "events"), ".rollmesh")
        # This makes a TensorBoard that is running forget the earlier file.
        self._add(step=0, session_log=SessionLog(status=SessionLog.START))
        return Mark(), f"tensorboard --logdir {self._folder}"

    def write(self, entry: Entry) -> None:
        values = [Summary.Value(tag=key, simple_value=value) for key, value in entry.figures.items()]
        for side, episodes in entry.samples.items():
            shown = "\n\n".join(f"{_heading(episode)}\n\n{episode['transcript']}" for episode in episodes)
            # TensorBoard renders Markdown, in which an indented block stays text.
            values += text(f"episodes/{side}", textwrap.indent(shown, "    ")).value
        self._add(step=entry.step, summary=Summary(value=values))

    def close(self, sent: Mark) -> None:
        self._writer.close()

    def _add(self, **fields: object) -> None:
        self._writer.write_event(Event(wall_time=time.time(), **fields))
        self._writer.flush()


def _heading(episode: dict[str, Any]) -> str:
    heading = "{task}, item {item}: reward {reward:g}".format(**episode)
    parts = [f"{name} {value:g}" for name, value in episode["components"].items() if value is not None]
    return f"{heading} ({', '.join(parts)})" if parts else heading
