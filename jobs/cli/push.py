"""Sends an exported model to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import httpx, validate_repo_id

from rollmesh.errors import InputError, RunError

# Weights and settings in another layout than the new ones would be loaded in their place.
_WEIGHTS = ["model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json"]
_SETTINGS = ["*chat_template*", "*processor_config.json", "generation_config.json"]


class Push:
    """Made before the model is loaded, so that it can refuse early. It changes nothing until `send`."""

    def __init__(self, repo: str, public: bool, replace: bool) -> None:
        self._api, self._public = HfApi(), public
        self._held: set[str] = set()
        get_session().timeout = 120  # by itself, the client waits for ever
        with self._reporting(InputError, f"--push {repo}"):
            validate_repo_id(repo)
            if not get_token():
                raise InputError("--push needs a token that may write: set HF_TOKEN, or run `hf auth login`")
            user = self._api.whoami()["name"]
            self._repo = repo if "/" in repo else f"{user}/{repo}"
            try:
                found = self._api.model_info(self._repo, timeout=30)
            except RepositoryNotFoundError:
                return
        if not (found.private or public):
            raise InputError(f"--push: {self._repo} exists and is public; add --public, or choose another name")
        if found.private and public:
            raise InputError(f"--push: {self._repo} exists and is private; open it on the hub, or leave --public out")
        self._held = {file.rfilename for file in found.siblings or ()}
        if not replace and self._held - {".gitattributes", "README.md"}:
            raise InputError(f"--push: {self._repo} already holds files; add --replace, or choose another name")

    def send(self, folder: Path, message: str) -> str:
        """Returns the model's address."""
        with self._reporting(RunError, f"cannot push to {self._repo}"):
            address = self._api.create_repo(self._repo, private=not self._public, exist_ok=True)
            self._api.upload_folder(
                repo_id=self._repo,
                folder_path=folder,
                commit_message=message,
                delete_patterns=_WEIGHTS + _SETTINGS,
                ignore_patterns=sorted(self._held & {"README.md"}),  # a model card that is there stays
            )
        return str(address)

    @contextmanager
    def _reporting(self, kind: type[Exception], what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
            raise kind(f"{what}: {' '.join(str(error).split()) or type(error).__name__}") from None
