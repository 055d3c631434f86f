"""Requests to one Kubernetes API server, through the official client, as plain JSON."""

import asyncio
import json
import os
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import urllib3
from kubernetes import client, config

from rollmesh.config.explain import nearest
from rollmesh.envs.incident.backend import Rejected
from rollmesh.envs.incident.manifests import Object
from rollmesh.errors import EnvFault, InputError
from rollmesh.utils.redaction import describe
from rollmesh.web.addresses import name_of, parse_url

REQUEST_SECONDS = 30
GET_A_CLUSTER = (
    "Install kind (https://kind.sigs.k8s.io) and Docker, run `kind create cluster`, and name the context kind-kind. "
    "A task without a context uses the simulator, which needs nothing."
)
_GROUPS = dict.fromkeys(["deployments", "replicasets"], "/apis/apps/v1") | dict.fromkeys(
    ["roles", "rolebindings"], "/apis/rbac.authorization.k8s.io/v1"
)
_CONNECTION = "host", "ssl_ca_cert", "verify_ssl", "tls_server_name", "proxy"


class Declined(Rejected):
    """The API server's own refusal."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def path_of(kind: str, namespace: str | None = None, name: str | None = None) -> str:
    parts = [*(["namespaces", namespace] if namespace else []), kind, *([name] if name else [])]
    return "/".join([_GROUPS.get(kind, "/api/v1"), *(quote(part, safe=":") for part in parts)])


def machine_name(context: str, kubeconfig: str | None) -> str:
    """The API server's address, so that two contexts for one cluster share a lock. It asks nobody for credentials."""
    file = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        found = config.kube_config.KubeConfigMerger(file).config
        if found is None:
            raise InputError(f"there is no kubeconfig at {file}, and so no cluster. {GET_A_CLUSTER}")
        contexts, clusters = ({item["name"]: item for item in found[key]} for key in ("contexts", "clusters"))
        if context not in contexts:
            hint = nearest(context, contexts) if contexts else f". {GET_A_CLUSTER}"
            raise InputError(f"{file} has no context {context!r}{hint}")
        return (
            f"kubernetes/{name_of(parse_url(clusters[contexts[context]['context']['cluster']]['cluster']['server']))}"
        )
    except InputError:
        raise
    except Exception as error:  # the client lets those of YAML and of any missing key through
        raise InputError(f"cannot read context {context!r} of {file}: {type(error).__name__}") from None


class KubeApi:
    """Whatever goes wrong on the way is an `EnvFault`."""

    def __init__(self, settings: client.Configuration, context: str) -> None:
        settings.retries = False  # a write is sent once, and no redirect is followed
        settings.connection_pool_maxsize = 16
        self.context = context
        self._client = client.ApiClient(settings)

    @classmethod
    async def connect(cls, context: str, kubeconfig: str | None) -> "KubeApi":
        """Never the current context, which may be production."""
        machine_name(context, kubeconfig)
        settings, file = client.Configuration(), kubeconfig or os.environ.get("KUBECONFIG")
        try:
            await asyncio.to_thread(config.load_kube_config, file, context, settings, persist_config=False)
        except Exception as error:
            raise EnvFault(f"cannot load the credentials of context {context}: {describe(error)}") from None
        return cls(settings, context)

    def with_token(self, token: str) -> "KubeApi":
        """The same server, with none of this client's credentials."""
        settings = client.Configuration(api_key={"BearerToken": f"Bearer {token}"})
        for key in _CONNECTION:
            setattr(settings, key, getattr(self._client.configuration, key))
        return KubeApi(settings, self.context)

    async def send(self, method: str, path: str, body: Any = None, **query: Any) -> tuple[int, str]:
        patch = "json-patch+" if isinstance(body, list) else "merge-patch+"
        headers = {"Content-Type": f"application/{patch if method == 'PATCH' else ''}json"}

        def exchange() -> tuple[int, str]:
            request = self._client.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=REQUEST_SECONDS)
            return response.status, response.read().decode(errors="replace")

        try:
            return await asyncio.to_thread(exchange)
        except (urllib3.exceptions.HTTPError, client.ApiException, OSError) as error:
            reason = " ".join(describe(error).split())
            raise EnvFault(
                f"the cluster of context {self.context} does not answer: {reason:.200}. Start it, or make one. "
                + GET_A_CLUSTER
            ) from None

    async def text(self, method: str, path: str, body: Any = None, **query: Any) -> str:
        status, text = await self.send(method, path, body, **query)
        if status < 300:
            return text
        with suppress(ValueError, KeyError, TypeError):
            text = json.loads(text)["message"]
        if status in (400, 403, 404, 409, 422):
            raise Declined(text, status)
        raise EnvFault(f"the cluster of context {self.context} answered {method} {path} with {status}: {text:.300}")

    async def ask(self, method: str, path: str, body: Any = None, **query: Any) -> Object:
        try:
            return dict(json.loads(await self.text(method, path, body, **query)))
        except (ValueError, TypeError):
            raise EnvFault(f"context {self.context} leads to something other than Kubernetes") from None

    async def if_there(self, method: str, path: str, body: Any = None) -> Object | None:
        try:
            return await self.ask(method, path, body)
        except Declined as refusal:
            if refusal.status != 404:
                raise
        return None

    async def items(self, kind: str, namespace: str, **query: Any) -> list[Object]:
        return list((await self.ask("GET", path_of(kind, namespace), **query))["items"])

    async def put(self, namespace: str | None, manifest: Object) -> Object:
        """Bring an object up to date, or create it."""
        kind = f"{manifest['kind'].lower()}s"
        changed = await self.if_there("PATCH", path_of(kind, namespace, manifest["metadata"]["name"]), manifest)
        return changed or await self.ask("POST", path_of(kind, namespace), manifest)

    def close(self) -> None:
        self._client.close()
