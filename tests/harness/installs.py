"""Installs other people's programs and a model into .deps/, once, for tests/real/.

A test is skipped where a download cannot be made. Whatever goes wrong after that is a failure.
"""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.host import Host
from harness.namespaces import loopback_only
from harness.paths import DEPS
from harness.processes import eventually


def conda_environment(name, *packages):
    """The folder of programs of an environment with these packages of conda-forge."""
    prefix = DEPS / "conda" / name
    stamp, wanted = prefix / "installed", "\n".join(packages)
    if not stamp.exists() or stamp.read_text() != wanted:
        if not shutil.which("micromamba"):
            pytest.skip(f"installing {name} needs micromamba")
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--no-pyc", "--prefix", prefix]
        create += ["--override-channels", "--channel", "conda-forge"]
        done = subprocess.run([*create, *packages], capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"micromamba could not install {name}: {done.stderr.strip()[-400:]}")
        stamp.write_text(wanted)
    return prefix / "bin"


def debian_13_package(name):
    """The folder in which it is unpacked. It comes from the mirror that this system uses."""
    folder = DEPS / "debian-13" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        ask = "apt-get indextargets --no-release-info --format '$(REPO_URI)'"
        mirrors = [uri for uri in subprocess.getoutput(ask).split() if uri.endswith("/debian/")]
        if not mirrors:
            pytest.skip(f"installing {name} needs a mirror of Debian")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            key = "/usr/share/keyrings/debian-archive-keyring.gpg"
            Path(scratch, "list").write_text(f"deb [signed-by={key}] {mirrors[0]} trixie main\n")
            Path(scratch, "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-qq", f"-oDir::Etc::SourceList={scratch}/list"]
            apt += ["-oDir::Etc::SourceParts=/dev/null", f"-oDir::State::Lists={scratch}/lists"]
            apt += ["-oDir::State::Status=/dev/null", f"-oDir::Cache={scratch}"]
            for words in (["update"], ["download", name]):
                done = subprocess.run([*apt, *words], cwd=scratch, capture_output=True, text=True)
                if done.returncode:
                    pytest.skip(f"{name} could not be downloaded: {done.stderr.strip()[-400:]}")
            (package,) = Path(scratch).glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", package, f"{scratch}/files"], check=True)
            Path(scratch, "files").rename(folder)
    return folder


def gguf_model(name):
    """A model of the Hugging Face Hub, as a file that llama.cpp loads."""
    path = DEPS / "models" / f"{name}.gguf"
    if not path.exists():
        import huggingface_hub  # the benchmark uses this file too, and does without it

        ollama = conda_environment("ollama", "ollama=*=cpu*") / "ollama"
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            weights = Path(scratch, "weights")
            files = ["config.json", "*token*.json", "generation_config.json", "model.safetensors"]
            try:
                huggingface_hub.snapshot_download(name, local_dir=weights, allow_patterns=files)
            except OSError as error:
                pytest.skip(f"{name} could not be downloaded: {error}")
            convert_to_gguf(ollama, weights, Path(scratch)).rename(path)
    return path


def convert_to_gguf(ollama, weights, home):
    """Has Ollama import the weights, and returns the GGUF file that it keeps of them."""
    env = {"HOME": str(home), "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": "127.0.0.1:11434"}
    with contextlib.closing(Host()) as host, host.log_file.open("w") as log:
        command = [*loopback_only(host), ollama]
        host.spawn(*command, "serve", env=env, stdout=log, stderr=log)
        eventually(lambda: host.run(*command, "list", env=env, status=None).returncode == 0)
        recipe = host.write("Modelfile", f'FROM "{weights}"\n')
        done = host.spawn(*command, "create", "model", "--file", recipe, env=env).finish(900)
        assert done.returncode == 0, done.stderr
        imported = host.run(*command, "show", "model", "--modelfile", env=env).stdout
    (line,) = (line for line in imported.splitlines() if line.startswith("FROM "))
    return Path(line.removeprefix("FROM "))
