"""What the GPU checks share: nvidia-smi, a daemon of their own, its workers, and the verdict."""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MiB = 1 << 20
GiB = 1 << 30
PATIENCE_S = 120
PASSED, FAILED, SKIPPED = 0, 1, 77
HERE = Path(__file__).resolve().parent
FILLER = [sys.executable, str(HERE / "filler.py")]
SIMULATED = "GPUADMIT_SIM_DIR" in os.environ
# Says what it was granted, and allocates only when it is told to.
WORKER = 'echo "$GPUADMIT_BYTES"; read -r go && exec "$0" "$GPUADMIT_BYTES"'

Gpus = dict[str, dict[str, str]]  # nvidia-smi's rows, by UUID
Verdict = tuple[int, str]


class CheckError(Exception):
    """Something without which the check cannot go on."""


class Report:
    def __init__(self) -> None:
        self.held = 0
        self.failed = 0

    def expect(self, holds: bool, text: str) -> None:
        self.held += holds
        self.failed += not holds
        print(f"  {'ok  ' if holds else 'FAIL'}  {text}", flush=True)

    def same(self, what: str, ours: object, source: str, theirs: object) -> None:
        difference = "" if ours == theirs else f", but {source} says {theirs}"
        self.expect(ours == theirs, f"{what} is {ours}{difference}")

    def failure(self) -> Verdict:
        return FAILED, f"failed: {self.failed} of {self.failed + self.held} checks"


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CheckError(str(error)) from error
    if done.returncode != 0:
        said = (done.stdout + done.stderr).strip()
        raise CheckError(f"{command[0]} exited with status {done.returncode}: {said}")
    return done.stdout


def smi(query: str, *fields: str) -> list[dict[str, str]]:
    """One row for each GPU or process, without the values that nvidia-smi does not have."""
    text = output_of(
        "nvidia-smi", f"--query-{query}={','.join(fields)}", "--format=csv,noheader,nounits"
    )
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [
        {name: cell for name, cell in zip(fields, row, strict=True) if not is_absent(cell)}
        for row in rows
        if len(row) == len(fields)
    ]


def is_absent(cell: str) -> bool:
    return cell == "N/A" or cell.startswith("[")  # such as [N/A] and [Not Supported]


def processes_on(uuid: str) -> set[str]:
    rows = smi("compute-apps", "gpu_uuid", "pid")
    return {row.get("pid", "unknown") for row in rows if row.get("gpu_uuid") == uuid}


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise CheckError(f"waited {PATIENCE_S} s in vain for {what}")
        time.sleep(0.05)


@contextlib.contextmanager
def running(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, bufsize=0, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_S)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def next_line(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout is not None
    if not select.select([process.stdout], [], [], PATIENCE_S)[0]:
        raise CheckError(f"a worker said nothing for {PATIENCE_S} s")
    return str(process.stdout.readline().decode().strip())


class RealHost:
    def __init__(self, programs: Path, scratch: Path, report: Report) -> None:
        self.programs = programs
        self.scratch = scratch
        self.report = report
        self.env = os.environ | {"GPUADMIT_SOCKET": str(scratch / "socket")}
        self.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        self.visible = self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def ask(self, command: str) -> Any:
        return json.loads(output_of(self.programs / "gpuadmit", command, "--json", env=self.env))

    def device(self, uuid: str) -> Any:
        return next(device for device in self.ask("status")["devices"] if device["uuid"] == uuid)

    def cuda(self, visible: str | None = None) -> dict[str, dict[str, str]]:
        env = self.env | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        try:
            text = output_of(self.programs / "cuda-worker", "--list", env=env)
        except CheckError as error:
            if "with error 100" in str(error):  # CUDA_ERROR_NO_DEVICE
                return {}
            raise
        return {row["uuid"]: row for row in csv.DictReader(text.splitlines())}

    def first_idle(self, gpus: Gpus) -> str | None:
        """The first GPU within CUDA_VISIBLE_DEVICES that has no compute process."""
        shown = self.cuda(self.visible) if gpus else {}
        return next((uuid for uuid in gpus if uuid in shown and not processes_on(uuid)), None)

    @contextlib.contextmanager
    def daemon(self, config: Path | None = None) -> Iterator[None]:
        if config is None:
            config = self.scratch / "config.toml"
            config.touch()
        libraries = [str(self.programs.parent / "lib"), self.env.get("LD_LIBRARY_PATH", "")]
        env = self.env | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
        log = self.scratch / "log"
        command = [f"{self.programs}/gpuadmitd", f"--config={config}"]
        command += [f"--socket={self.scratch}/socket", f"--state-dir={self.scratch}/state"]
        with log.open("w") as file, running(*command, env=env, stdout=file, stderr=file) as daemon:
            wait_until(
                lambda: "ready on" in log.read_text() or daemon.poll() is not None,
                "the daemon to be ready",
            )
            try:
                self.ask("status")
                yield
            except CheckError as error:
                raise CheckError(f"{error}\nThe daemon's log:\n{log.read_text()}") from error

    def start_worker(
        self, stack: contextlib.ExitStack, uuid: str, size: str
    ) -> subprocess.Popen[bytes]:
        command = [f"{self.programs}/gpuadmit", "run", f"--device={uuid}", f"--mem={size}"]
        command += ["--wait=0", "--", "sh", "-c", WORKER, f"{self.programs}/cuda-worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return stack.enter_context(running(*command, env=self.env, **pipes))


def command_line(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def examine(judge: Callable[[RealHost, Gpus], Verdict], *fields: str) -> Verdict:
    """Gives `judge` this host, and the GPUs with those fields of nvidia-smi's."""
    try:
        gpus = {row["uuid"]: row for row in smi("gpu", "uuid", *fields) if "uuid" in row}
    except CheckError as error:
        return SKIPPED, f"skipped: no GPU was found ({error})"
    if SIMULATED:
        print("SIMULATED: the driver is a stand-in, so this tries only the check itself")
    is_packed = (HERE / "bin").is_dir()
    build = HERE if is_packed else Path(os.environ.get("BUILD_DIR", HERE / "../../build"))
    with tempfile.TemporaryDirectory(prefix="gpuadmit-") as scratch:
        try:
            return judge(RealHost(build.resolve() / "bin", Path(scratch), Report()), gpus)
        except CheckError as error:
            return FAILED, f"failed: {error}"


def conclude(judge: Callable[[RealHost, Gpus], Verdict], *fields: str) -> int:
    """Prints the verdict of examine(), and returns the exit status."""
    # So that the workers, in sessions of their own, are stopped too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    status, text = examine(judge, *fields)
    print(text)
    return status
