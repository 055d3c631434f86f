"""The five services, and the part of a deployment that faults and repairs change."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

QUOTA = "ic-tight-quota"
SECRET = "jwt-keys"
SECRET_KEYS = "current", "next"
LIVENESS_PATH = "/healthz"
STORE_HOSTS = "payments-db", "inventory-cache"


@dataclass(frozen=True)
class SecretKey:
    """A variable's value that comes from the namespace's Secret."""

    key: str

    def __str__(self) -> str:
        return f"<key {self.key} of secret {SECRET}>"


@dataclass(frozen=True)
class Images:
    """`right` needs busybox's applets, /bin/httpd among them. `wrong` needs /bin/sh, and must lack /bin/httpd."""

    right: str = "busybox:1.37"
    wrong: str = "alpine:3.20"

    @property
    def missing(self) -> str:
        registry, slash, name = self.right.partition("@")[0].rpartition("/")
        return f"{registry}{slash}{name.partition(':')[0]}:2.4.1-rc7"


@dataclass(frozen=True)
class Release:
    """A pod template. Memory is in MiB."""

    image: str
    command: tuple[str, ...]
    env: Mapping[str, str | SecretKey]
    memory_request: int = 32
    memory_limit: int = 128
    liveness_path: str = LIVENESS_PATH

    def with_env(self, values: Mapping[str, str | SecretKey]) -> "Release":
        return replace(self, env={**self.env, **values})


@dataclass(frozen=True)
class Service:
    name: str
    namespace: str
    env: Mapping[str, str | SecretKey] = field(default_factory=dict)
    calls: tuple[str, ...] = ()
    store: str | None = None

    def release(self, images: Images) -> Release:
        return Release(images.right, ("/bin/sh", "/app/start.sh", self.name), self.env)


_DATABASE = {"DATABASE_URL": "db://payments-db/payments"}
_SIGNING = {"JWT_SECRET": SecretKey("current")}

SERVICES = {
    service.name: service
    for service in (
        Service("payments-api", "ic-payments", {**_DATABASE, **_SIGNING}, store="payments-db"),
        Service("payments-worker", "ic-payments", _DATABASE, store="payments-db"),
        Service("inventory-service", "ic-frontend", {"REDIS_HOST": "inventory-cache"}, store="inventory-cache"),
        Service("auth-service", "ic-auth", _SIGNING, calls=("payments-api",)),
        Service("checkout-frontend", "ic-frontend", calls=("inventory-service", "auth-service", "payments-api")),
    )
}
"""Each comes after those that it calls."""

NAMESPACES = tuple(dict.fromkeys(service.namespace for service in SERVICES.values()))
