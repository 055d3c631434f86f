"""The environment's config."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rollmesh.config.schema import Count, NonNegative, Positive, Share
from rollmesh.harness.settings import LISTED, EnvSettings, Names
from rollmesh.web.addresses import parse_url


def _address(text: str) -> str:
    return str(parse_url(text))


Addresses = Annotated[list[Annotated[str, AfterValidator(_address)]], LISTED]


class Settings(EnvSettings):
    """docs/guides/desktop.md is the guide."""

    server_url: Addresses = Field(default=["http://localhost:5000"], min_length=1)
    """The server in the VM. A list is a pool of machines."""
    evaluate_url: Addresses = Field(default=[])
    """The evaluate server, or for a pool a list in the same order. The default is `server_url` if that serves tasks, or
    else port 5050 of its host."""
    task_id: Names = Field(default=[])
    """An id, a list, or a range such as `match-colour-{0..199}`. A bare UUID finds its id with a suffix such as
    `-WOS`."""
    task_files: Names = Field(default=[])
    """Task JSON files or folders. All are played unless `task_id` picks some; other ids come from the server."""
    max_steps: Count = 15
    """The most replies, invalid ones included. The task's `max_turns`, if set, also applies."""
    evaluate_at_done: bool = True
    """If false, nothing is scored."""
    partial_credit: Annotated[Share, Field(lt=1)] = 0
    """For a task that needs several checks to pass: a failure is paid this times the share that do. Success is still
    that of all checks."""
    action_type: Literal["fractional", "pixel"] = "fractional"
    """With `pixel`, coordinates are pixels of the screen, and not of a resized screenshot."""
    state_key: Literal["accessibility", "screenshot"] = "accessibility"
    """What GiGPO compares states by: a hash of the accessibility tree where there is one, or of the screenshot, which
    is faster."""
    action_wait: NonNegative = 0.5
    """Seconds between an action and the next screenshot."""
    setup_wait: NonNegative = 2
    """Seconds between the setup and the first screenshot."""
    request_timeout: Positive = 90
    """Seconds for a request. The task's `timeouts` also apply."""
    evaluate_timeout: Positive = 180
    """Seconds for the setup and for the scoring."""
    settle: NonNegative = 120
    """The VM's cooldown after a fault, in seconds."""
    restore: str | list[str] | None = None
    """The restore hook: a command that undoes the last episode."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.evaluate_url and len(self.evaluate_url) != len(self.server_url):
            raise ValueError(
                f"server_url lists {len(self.server_url)} and evaluate_url {len(self.evaluate_url)}, but an evaluate "
                "server scores one VM: give one for each, in the same order"
            )
        if not (self.task_id or self.task_files):
            raise ValueError("the config needs task_id or task_files")
        return self

    def each_machine(self) -> list[Self]:
        """The settings for each desktop of a pool."""
        return [
            self.model_copy(update={"server_url": [url], "evaluate_url": self.evaluate_url[index : index + 1]})
            for index, url in enumerate(self.server_url)
        ]
