"""The nodes of a cluster: one with a real kubelet and containerd, and others with only a plugin."""

import contextlib
import hashlib
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from harness.api import Api, methods
from harness.cluster import ADDRESS, IMAGE
from harness.installs import debian_13_package
from harness.paths import BIN, BUILD, put_on_path
from harness.processes import eventually
from harness.sandbox import SandboxHost

DRA = methods("client/kubernetes", ("dra.proto",))
NODE_ADDRESS = "10.97.0.1"
# The kubelet wants these, and is shown files in their place.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.conf_dir = "/run/cni"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"DRAConsumableCapacity": True, "KubeletCrashLoopBackOffMax": True},
    "address": NODE_ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
    # A failure is tried again after seconds, and not after minutes.
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "syncFrequency": "3s",
}


def build_image(folder):
    """An installation with its libraries, a shell and cuda-worker, as `docker save` writes it."""
    root = folder / "image"
    install = ["cmake", "--install", BUILD, "--strip", "--prefix", root / "usr"]
    subprocess.run(install, check=True, capture_output=True)
    programs = root / "usr/bin"
    for program in (BIN / "cuda-worker", "/bin/busybox", "/usr/bin/env"):
        shutil.copy(program, programs)
    for name in ("sh", "sleep"):
        (programs / name).symlink_to("busybox")
    linked = [*programs.iterdir(), *root.glob("usr/lib/gpuadmit/**/*.so*")]
    needs = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", needs)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.add(root, ".")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    config = {
        "architecture": subprocess.getoutput("dpkg --print-architecture"),
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin"], "Cmd": ["sleep", "infinity"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "image.tar", "w") as image:
        for name in ("manifest.json", "config.json", "layer.tar"):
            image.add(folder / name, name)
    return folder / "image.tar"


class Node(SandboxHost):
    """A simulated host that has joined the cluster."""

    def __init__(self, cluster, name):
        super().__init__(cluster.sandbox)
        self.cluster, self.name = cluster, name
        self.env = cluster.env | {"GPUADMIT_SOCKET": str(self.socket)}

    def leftovers(self):
        """All that prepared claims have on the node."""
        files = [*self.cdi_dir.glob("gpuadmit*"), *self.claims_dir.glob("*")]
        return [grant for grant in self.grants() if grant["pods"]] + files

    @property
    def claims_dir(self):
        return self.kubelet_dir / "plugins/gpuadmit/claims"


class RealNode(Node):
    def __init__(self, cluster, name):
        programs = debian_13_package("containerd") / "usr/bin"
        super().__init__(cluster, name)
        put_on_path(self, programs)
        self.socket = self.folder / "run/gpuadmit.sock"
        self.socket.parent.mkdir()
        self.env["GPUADMIT_SOCKET"] = str(self.socket)
        self.kubelet_dir = self.folder / "lib/kubelet"
        self.cdi_dir = self.sandbox.root / "run/cdi"

    def join(self):
        steps = [f"busybox ip address add {NODE_ADDRESS}/32 dev lo"]
        for name in ("lib", "log"):
            steps += [
                f"mkdir {self.folder}/{name}",
                f"mount --bind {self.folder}/{name} /var/{name}",
            ]
        for name, value in SYSCTLS.items():
            steps += [f"mount --bind {self.write(f'sysctl/{name}', f'{value}')} /proc/sys/{name}"]
        self.run("sh", "-ec", "\n".join([*steps, "mount --make-rshared /"]))
        self.offer_gpus()
        self.serve(
            "containerd", "containerd", "--config", self.write("containerd.toml", CONTAINERD)
        )
        image = build_image(self.folder)
        self.run("ctr", "--namespace=k8s.io", "images", "import", image)
        self.start_kubelet()
        eventually(lambda: self.cluster.get(f"/api/v1/nodes/{self.name}"))
        return self

    def offer_gpus(self):
        """In place of NVIDIA's CDI file. The stand-in has no device nodes, so a variable picks."""
        machine, options = f"{self.socket}.sim", ["bind"]
        edits = {
            "env": ["GPUADMIT_SIM_DIR=/machine", "LD_LIBRARY_PATH=/usr/lib/gpuadmit/sim"],
            "mounts": [{"hostPath": machine, "containerPath": "/machine", "options": options}],
        }
        devices = [
            {"name": uuid, "containerEdits": {"env": [f"CUDA_VISIBLE_DEVICES={uuid}"]}}
            for uuid in (device["uuid"] for device in self.devices())
        ]
        spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": devices}
        self.cdi_dir.mkdir()
        (self.cdi_dir / "nvidia.json").write_text(json.dumps(spec | {"containerEdits": edits}))

    def start_kubelet(self):
        self.kubelet = self.serve(
            "kubelet",
            "kubelet",
            f"--config={self.write('kubelet.json', json.dumps(KUBELET))}",
            f"--kubeconfig={self.cluster.kubeconfig}",
            f"--hostname-override={self.name}",
            f"--node-ip={NODE_ADDRESS}",
            "--node-labels=kubelet=real",
        )

    def use_hosts_daemon(self, **values):
        self.cluster.install(
            daemon={"inPod": False, "socketDir": str(self.socket.parent)}, **values
        )

    def pids_in_chart(self, program):
        """As the sandbox numbers them, with each one's folder in /proc."""
        found = {}
        for folder in (self.sandbox.root / "proc").glob("[0-9]*"):
            try:
                is_it = (folder / "cmdline").read_text().split("\0")[0] == program
                if is_it and "kubepods" in (folder / "cgroup").read_text():
                    found[int(folder.name)] = Path(folder)
            except OSError:
                continue
        return found

    def kill_in_chart(self, program):
        pid = min(eventually(lambda: self.pids_in_chart(program)))
        self.run("sh", "-c", f"kill -KILL {pid}")

    def plugin_log(self):
        return self.cluster.kubectl("logs", "--namespace=gpuadmit", "daemonset/gpuadmit").stdout


class BareNode(Node):
    """Its plugin is a plain process with the chart's account. The test may play the kubelet."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.kubelet_dir, self.cdi_dir = self.folder / "kubelet", self.folder / "cdi"
        self.plugin = None

    def join(self):
        self.cluster.add_node(self.name)
        self.write("account/ca.crt", self.cluster.authority.read_text())
        self.write("account/token", self.new_token())
        return self

    def new_token(self):
        bound = ["--bound-object-kind=Node", f"--bound-object-name={self.name}"]
        words = ["create", "token", "gpuadmit", "--namespace=gpuadmit", *bound]
        return self.cluster.kubectl(*words).stdout

    def plugin_command(self, rise_delay="2s"):
        places = {"credentials": "account", "kubelet-dir": "kubelet", "cdi-dir": "cdi"}
        command = ["gpuadmit-kubelet-plugin", f"--node={self.name}", f"--rise-delay={rise_delay}"]
        command += [f"--{flag}={self.folder}/{name}" for flag, name in places.items()]
        return [*command, f"--api-server=https://{ADDRESS}"]

    def start_plugin(self, prefix=(), **options):
        self.write("plugin.log", "")
        self.plugin = self.serve("plugin", *prefix, *self.plugin_command(**options))
        self.await_log("serving the node")
        return self

    def as_kubelet(self, method, claim, timeout=45):
        """Calls NodePrepareResources or NodeUnprepareResources, and gives the claim's outcome."""
        about = claim["metadata"]
        claims = [{"space": about["namespace"], "uid": about["uid"], "name": about["name"]}]
        socket = self.claims_dir.parent / "dra.sock"
        with contextlib.closing(Api(socket, DRA)) as api:
            reply = getattr(api, f"Node{method}Resources")(claims=claims, timeout=timeout)
        assert list(reply.claims) == [about["uid"]]
        return reply.claims[about["uid"]]

    def await_log(self, text):
        try:
            eventually(lambda: text in self.log_of("plugin"))
        except AssertionError as error:
            raise AssertionError(f"no {text!r} in:\n{self.log_of('plugin')}") from error

    def close(self):
        try:
            if self.plugin:
                print(self.log_of("plugin"))
                self.plugin.terminate()
                assert self.plugin.wait(5) == 0
        finally:
            super().close()
            self.cluster.call("DELETE", f"/api/v1/nodes/{self.name}")
