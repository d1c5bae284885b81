"""The kernel spec of docs/recipes.md, with ipykernel and the client that Jupyter itself uses."""

import contextlib
import json
import os
import signal
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.restarter import KernelRestarter

from harness import H100_UUID, GiB, eventually
from harness.commands import state_of
from harness.recipes import examples

STARTING_S = 120

USE_GPU = """
from subprocess import PIPE, Popen
gpu = Popen("gpuadmit-sim use 0 8GiB".split(), stdin=PIPE, stdout=PIPE, text=True, bufsize=1)
def become(state):
    print(state, file=gpu.stdin)
    assert gpu.stdout.readline() == "ok\\n"
gpu.stdout.readline()
become("busy")
"""

JUPYTER = """
import sys
from jupyter_client import KernelManager
manager = KernelManager(kernel_name="gpu", transport="ipc", connection_file="kernel.json")
manager.start_kernel()
manager.client().wait_for_ready()
print(manager.provisioner.pid, flush=True)
sys.stdin.read()
"""


class Notebook:
    """Its kernel is reached by Unix sockets, as it has a network of its own."""

    def __init__(self, host):
        self.log = host.folder / "jupyter.log"
        self.manager = KernelManager(
            kernel_name="gpu",
            transport="ipc",
            ip=str(host.folder / "kernel"),
            connection_file=str(host.folder / "kernel.json"),
            shutdown_wait_time=60,
        )
        self.stderr = self.log.open("w")
        self.manager.start_kernel(env=host.env, cwd=host.folder, stderr=self.stderr)
        self.client = self.manager.client()
        self.client.start_channels()

    def run(self, cell, on_output=lambda: None):
        """What the cell prints, and the name of its error."""
        self.client.wait_for_ready(STARTING_S)
        shown = []

        def show(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])
                on_output()

        reply = self.client.execute_interactive(cell, timeout=STARTING_S, output_hook=show)
        return "".join(shown) + reply["content"].get("ename", "")

    def exit_status(self):
        return self.manager.provisioner.process.wait(STARTING_S)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        self.stderr.close()
        print(self.log.read_text())


@pytest.fixture
def install_spec(h100, offline, monkeypatch):
    """Installs the recipe, with some of its words replaced."""
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        h100.env[name] = str(h100.folder / name)
        monkeypatch.setenv(name, h100.env[name])

    def install(changes, prefix=()):
        spec = json.loads(examples()["Jupyter", "json"][0])
        changes = changes | {"/opt/venv/bin/python": sys.executable}
        assert set(changes) <= set(spec["argv"])
        spec["argv"] = [*offline, *prefix, *(changes.get(word, word) for word in spec["argv"])]
        h100.write("JUPYTER_PATH/kernels/gpu/kernel.json", json.dumps(spec))

    return install


@pytest.fixture
def open_notebook(h100, install_spec):
    with contextlib.ExitStack() as notebooks:

        def start(changes=None):
            install_spec(changes or {})
            return notebooks.enter_context(contextlib.closing(Notebook(h100)))

        yield start


def test_cells_run_in_a_grant_that_outlasts_an_interrupt_and_ends_with_the_kernel(
    h100, open_notebook
):
    notebook = open_notebook()
    ask = "import os; print(os.environ['GPUADMIT_GRANT_ID'], os.environ['CUDA_VISIBLE_DEVICES'])"
    shown = notebook.run(ask)
    (grant,) = h100.grants()
    assert (grant["label"], grant["bytes"]) == ("notebook", 16 * GiB)
    assert shown == f"{grant['id']} {H100_UUID}\n"

    endless = "import time\nprint(end='.', flush=True)\nwhile True: time.sleep(0.01)"
    assert notebook.run(endless, notebook.manager.interrupt_kernel) == ".KeyboardInterrupt"
    assert notebook.run(ask) == shown

    # With `now`, Jupyter sends SIGKILL to the whole process group, the keeper included.
    for now in (False, True):
        (before,) = h100.grant_ids()
        notebook.manager.restart_kernel(now=now)
        after = notebook.run(ask).split()[0]
        assert after != before
        eventually(lambda after=after: h100.grant_ids() == [after])

    notebook.manager.shutdown_kernel()
    eventually(lambda: not h100.grants())


def test_a_kernel_starts_when_its_memory_is_free(h100, open_notebook):
    blocker = h100.grant("70GiB")
    notebook = open_notebook()
    eventually(h100.waiters)
    h100.cli("release", blocker["id"])
    assert notebook.run("print(6 * 7)") == "42\n"


def test_a_kernel_whose_wait_runs_out_says_why_in_the_log(h100, open_notebook):
    h100.grant("70GiB")
    notebook = open_notebook({"45s": "1s"})
    assert notebook.exit_status() == 125
    assert "does not fit" in notebook.log.read_text()


def test_a_kernel_yields_only_when_idle_and_waits_in_turn_when_restarted(h100, open_notebook):
    notebook = open_notebook({"2h": "1s"})
    assert notebook.run(USE_GPU) == ""
    eventually(lambda: not h100.grants()[0]["idle"])
    job = h100.waiter("70GiB")
    assert notebook.run("import time; time.sleep(2)") == ""
    assert not h100.grants()[0]["recall"]

    notebook.client.execute("become('idle')")
    assert notebook.exit_status() == 75
    granted = json.loads(job.finish().stdout)["grant"]
    assert h100.grant_ids() == [granted["id"]]

    KernelRestarter(kernel_manager=notebook.manager, random_ports_until_alive=False).poll()
    eventually(lambda: [waiter["label"] for waiter in h100.waiters()] == ["notebook"])
    h100.cli("idle", granted["id"])
    eventually(lambda: h100.grants()[0]["recall"])
    notebook.manager.shutdown_kernel()
    eventually(lambda: not h100.waiters())


@pytest.mark.parametrize("is_tied", [False, True], ids=["when recalled", "at once with setpriv"])
def test_the_kernel_of_a_jupyter_that_is_killed_ends(h100, install_spec, is_tied):
    install_spec({"2h": "1s"}, ["setpriv", "--pdeathsig", "TERM"] if is_tied else [])
    jupyter = h100.spawn(sys.executable, "-c", JUPYTER, cwd=h100.folder)
    wrapper = int(jupyter.line(timeout=STARTING_S))
    try:
        jupyter.die()
        if not is_tied:
            h100.grant("70GiB", "--wait", "forever")
        eventually(lambda: state_of(wrapper) is None)
        assert "notebook" not in [grant["label"] for grant in h100.grants()]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(wrapper, signal.SIGKILL)
