"""A real Kubernetes of one node, in private namespaces. Its API server is relayed to a port on our loopback."""

import json
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from tarfile import SYMTYPE, TarFile, TarInfo
from types import SimpleNamespace

from tests.support.namespaces import Namespaces, lacking, need

CONTEXT = "private"
# Any pull goes to this node's own loopback, where nothing listens.
IMAGE, WRONG_IMAGE, PAUSE = (f"localhost/{name}:1" for name in ("busybox", "shell", "pause"))
NODE = "10.99.0.1"
CONDA = "micromamba create -p .venv/tools -c conda-forge kubernetes-server kubernetes-node kubernetes-client etcd"
PROGRAMS = {
    **dict.fromkeys(["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"], CONDA),
    **dict.fromkeys(["kubelet", "kube-proxy", "kubectl"], CONDA),
    **{name: f"apt-get install {name}" for name in ("containerd", "runc", "iptables", "openssl")},
    "busybox": "apt-get install busybox-static",
}
CNI = Path("/usr/lib/cni")

# The kubelet insists on setting three sysctls that belong to the whole host. It gets plain files in their place.
SETUP = f"""
hostname node
ip link add cni0 type bridge; ip address add {NODE}/24 dev cni0; ip link set cni0 up
ip route add 10.96.0.0/24 dev cni0
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  file=$(mktemp -p /run); echo "${{setting#*=}}" > "$file"; mount --bind "$file" "/proc/sys/${{setting%=*}}"
done
"""
RELAY = """
import asyncio, socket, sys

async def pour(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()

async def relay(reader, writer):
    inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", 6443)
    await asyncio.gather(pour(reader, inner_writer), pour(inner_reader, writer), return_exceptions=True)

async def main():
    await (await asyncio.start_server(relay, sock=socket.socket(fileno=int(sys.argv[1])))).serve_forever()

asyncio.run(main())
"""


def write_kubeconfig(path, port, token="none", authority=None):
    cluster = {"server": f"https://127.0.0.1:{port}", "tls-server-name": "localhost"}
    cluster |= {"certificate-authority": str(authority)} if authority else {}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "one", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": "one", "user": "admin"}} for name in (CONTEXT, "alias")],
        "current-context": CONTEXT,
    }
    path.write_text(json.dumps(config))
    return str(path)


@contextmanager
def kubernetes(folder):
    """Yields its `kubeconfig`, and `kubectl(*arguments)`, which runs the real program as an administrator."""
    for program, install in PROGRAMS.items():
        need(program, install)
    if not (CNI / "bridge").exists():
        lacking("the CNI plugins are not installed: apt-get install containernetworking-plugins")
    token, authority = secrets.token_hex(16), folder / "certs/apiserver.crt"
    inner = write_kubeconfig(folder / "inner.json", 6443, token, authority)
    with socket.create_server(("127.0.0.1", 0)) as listener, Namespaces(folder, SETUP) as inside:

        def kubectl(*arguments):
            return inside.run(["kubectl", f"--kubeconfig={inner}", *arguments])

        def succeeds(*command):
            try:
                return inside.run(command) or True
            except AssertionError:
                return False

        daemons = _start_control_plane(inside, folder, token)
        daemons.append(_start_containerd(inside, folder))
        inside.wait_until(lambda: succeeds("ctr", "version"), *daemons)
        inside.run(["ctr", "-n", "k8s.io", "images", "import", _images(folder / "images.tar")])
        inside.wait_until(lambda: succeeds("kubectl", f"--kubeconfig={inner}", "get", "--raw=/readyz"), *daemons)
        daemons += _start_rest(inside, folder, inner)
        inside.wait_until(lambda: " Ready " in kubectl("get", "nodes"), *daemons)
        relay = subprocess.Popen(
            inside.command([sys.executable, "-c", RELAY, listener.fileno()]), pass_fds=[listener.fileno()]
        )
        kubeconfig = write_kubeconfig(folder / "outer.json", listener.getsockname()[1], token, authority)
        try:
            yield SimpleNamespace(kubeconfig=kubeconfig, kubectl=kubectl)
        except BaseException:
            print(kubectl("get", "pods,events", "--all-namespaces"))
            raise
        finally:
            relay.kill()  # its child ends with the namespaces
            relay.wait()


def _start(inside, name, command):
    """nsenter's working folder belongs to the mounts outside, where `getcwd` cannot name it."""
    return inside.start(name, ["env", f"--chdir={inside.folder}", *command])


def _start_control_plane(inside, folder, token):
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    inside.run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", "accounts.key"])
    options = f"""--etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --advertise-address={NODE}
        --service-cluster-ip-range=10.96.0.0/24 --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --service-account-issuer=https://node.invalid --kubelet-preferred-address-types=InternalIP"""
    return [
        _start(inside, "etcd", ["etcd", "--data-dir=/var/lib/etcd"]),
        _start(inside, "apiserver", ["kube-apiserver", *options.split()]),
    ]


def _start_containerd(inside, folder):
    (folder / "cni").mkdir()
    addresses = {"type": "host-local", "ranges": [[{"subnet": "10.99.0.0/24"}]], "routes": [{"dst": "10.96.0.0/24"}]}
    network = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
    (folder / "cni/10.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [network]}))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = "{CNI}", conf_dir = "{folder}/cni" }}
    """)
    return _start(inside, "containerd", ["containerd", "--config=containerd.toml"])


def _start_rest(inside, folder, kubeconfig):
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "0%"},
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    alone = "--leader-elect=false --secure-port=0"
    options = {
        "kube-controller-manager": f"{alone} --service-account-private-key-file=accounts.key"
        " --flex-volume-plugin-dir=/var/lib/volume-plugins",
        "kube-scheduler": alone,
        "kubelet": f"--config=kubelet.json --node-ip={NODE}",
        # With these, it changes no setting of the host's kernel.
        "kube-proxy": "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0"
        " --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0 --masquerade-all",
    }
    return [_start(inside, name, [name, f"--kubeconfig={kubeconfig}", *own.split()]) for name, own in options.items()]


def _images(path):
    """An archive as `docker save` writes it, made of this host's static busybox."""
    busybox = need("busybox", PROGRAMS["busybox"])
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[subprocess.check_output(["uname", "-m"], text=True).strip()]
    files, manifest = {}, []
    for name, own in {IMAGE: applets, WRONG_IMAGE: applets - {"httpd"}, PAUSE: applets}.items():
        layer = _tar({"bin/busybox": Path(busybox).read_bytes()} | {f"bin/{one}": "busybox" for one in sorted(own)})
        digest = sha256(layer).hexdigest()
        config = {
            "architecture": architecture,
            "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "1000000"], "Labels": {"name": name}},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        files |= {f"{digest}.tar": layer, f"{len(manifest)}.json": json.dumps(config).encode()}
        manifest.append({"Config": f"{len(manifest)}.json", "RepoTags": [name], "Layers": [f"{digest}.tar"]})
    path.write_bytes(_tar(files | {"manifest.json": json.dumps(manifest).encode()}))
    return path


def _tar(entries):
    """Bytes make a file, and text a link."""
    with TarFile(fileobj=(buffer := BytesIO()), mode="w") as archive:
        for name, content in entries.items():
            entry = TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, str):
                entry.type, entry.linkname, content = SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, BytesIO(content))
    return buffer.getvalue()
