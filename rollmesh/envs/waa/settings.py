"""The environment's config."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rollmesh.config.schema import Count, NonNegative, Positive
from rollmesh.harness.settings import LISTED, EnvSettings, Names
from rollmesh.web.addresses import parse_url


def _address(text: str) -> str:
    return str(parse_url(text))


Addresses = Annotated[list[Annotated[str, AfterValidator(_address)]], LISTED]


class Settings(EnvSettings):
    """docs/desktop.md describes the keys."""

    server_url: Addresses = Field(default=["http://localhost:5000"], min_length=1)
    evaluate_url: Addresses = Field(default=[])
    task_id: Names = Field(default=[])
    task_files: Names = Field(default=[])
    max_steps: Count = 15
    evaluate_at_done: bool = True
    action_type: Literal["fractional", "pixel"] = "fractional"
    state_key: Literal["accessibility", "screenshot"] = "accessibility"
    action_wait: NonNegative = 0.5
    setup_wait: NonNegative = 2
    request_timeout: Positive = 90
    evaluate_timeout: Positive = 180
    settle: NonNegative = 120
    restore: str | list[str] | None = None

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
