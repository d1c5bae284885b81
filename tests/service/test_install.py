"""`cmake --install` and the .deb. Everything goes into folders that the test throws away."""

import re
import shutil
import subprocess

import pytest

from harness import BUILD, H100_UUID, ROOT, GiB
from harness.debian import DebianRoot, build_package
from harness.paths import SANITIZED, SANITIZER_FLAGS

VERSION = re.search(r"VERSION (\d+\.\d+\.\d+) ", (ROOT / "CMakeLists.txt").read_text())[1]

WORKER = """
#include <gpuadmit/client.h>

#include <cstdio>

int main() {
  auto grant = gpuadmit::Client().acquire({.bytes = 20 * gpuadmit::kGiB});
  if (!grant) {
    std::fputs(grant.error().message.c_str(), stderr);
    return 1;
  }
  std::puts(grant->id().c_str());
  std::fflush(stdout);
  std::getchar();
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(worker CXX)
find_package(gpuadmit 0.0.1 REQUIRED)  # any later version will do
add_executable(worker worker.cc)
target_link_libraries(worker PRIVATE gpuadmit::client)
"""


@pytest.fixture
def prefix(host):
    """An installation that has been moved since, and the only one on the host's PATH."""
    host.run("cmake", "--install", BUILD, "--prefix", host.folder / "first")
    prefix = (host.folder / "first").rename(host.folder / "prefix")
    host.env["PATH"] = f"{prefix}/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    return prefix


def test_the_python_package_and_the_chart_have_the_version_of_the_programs():
    assert f'\nversion = "{VERSION}"\n' in (ROOT / "client/python/pyproject.toml").read_text()
    chart = (ROOT / "packaging/helm/gpuadmit/Chart.yaml").read_text()
    assert re.findall(r"(?m)^(?:version|appVersion): (.*)$", chart) == [VERSION] * 2


def runs_a_job(host):
    script = 'echo "$CUDA_VISIBLE_DEVICES {bytes}"'
    done = host.cli("run", "--enforce", "--mem", "20GiB", "--", "sh", "-c", script, cwd="/")
    return done.stdout.split() == [H100_UUID, str(20 * GiB)]


def test_an_installation_runs_the_main_job_with_nothing_from_the_checkout(host, prefix):
    files = [path for path in prefix.rglob("*") if path.is_file()]
    for place in () if SANITIZED else (ROOT / "config", ROOT / "daemon", BUILD):
        assert [path for path in files if bytes(place) + b"/" in path.read_bytes()] == []

    host.config = prefix / "etc/gpuadmit/config.toml"
    host.start(cwd="/")
    assert runs_a_job(host)
    host.cli("reset", 0)
    assert host.device()["device_health_generation"] == 2
    for program in ("gpuadmit", "gpuadmitd"):
        assert host.run(program, "--version").stdout == f"{program} {VERSION}\n"
    host.run("protoc", "-o/dev/null", "gpuadmit/v1/admission.proto", cwd=prefix / "include")


@pytest.mark.parametrize("where", ["/usr", "/usr/local"])
def test_installing_again_keeps_an_edited_config(host, where):
    install = ("cmake", "--install", BUILD, "--prefix", where)
    staged = {"DESTDIR": str(host.folder / "root")}
    host.run(*install, env=staged)
    config = host.folder / "root/etc/gpuadmit/config.toml"
    assert config.read_text() == (ROOT / "config/config.toml").read_text()
    config.write_text("# mine")
    host.run(*install, env=staged)
    assert config.read_text() == "# mine"


def test_another_cmake_project_finds_the_library_and_takes_a_grant(host, prefix):
    source = host.write("worker/worker.cc", WORKER).parent
    host.write("worker/CMakeLists.txt", PROJECT)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}"]
    options += [f"-DCMAKE_CXX_FLAGS={flag}" for flag in SANITIZER_FLAGS]
    for command in (["-G", "Ninja", "-B", "out", *options], ["--build", "out"]):
        subprocess.run(["cmake", *command], cwd=source, check=True)

    host.start()
    worker = host.spawn(source / "out/worker")
    grant_id = worker.line()
    [grant] = host.grants()
    assert (grant["id"], grant["pid"], grant["bytes"]) == (grant_id, worker.pid, 20 * GiB)


@pytest.mark.parametrize(
    ("program", "help_flag"), [("gpuadmit", "--help-all"), ("gpuadmitd", "--help")]
)
def test_the_man_page_describes_every_option(host, prefix, program, help_flag):
    [page] = prefix.glob(f"share/man/man?/{program}.?.gz")
    shown = host.run("man", "--warnings", "--local-file", page, env={"MANWIDTH": "400"})
    assert shown.stderr == ""
    text = " ".join(shown.stdout.split())
    commands = re.findall(r"(?m)^gpuadmit (\w+):$", host.run(program, help_flag).stdout)
    assert (len(commands) > 10) == (program == "gpuadmit")
    helps = [host.run(program, *words, "--help").stdout for words in [[], *zip(commands)]]
    entries = re.findall(r"(?m)^  (--\S+).*?\s\s+([A-Z].*(?:\n {10,}.*)*)", "".join(helps))
    assert len(entries) >= 5
    for option, description in entries:
        words = re.escape(" ".join(description.split()))
        assert re.search(rf"{option} [^a-z]*(Excludes:( --\S+)+ )?{words}", text)


def test_bash_completes_commands_options_devices_and_grants(host, prefix):
    host.start("workstation")
    grant_id = host.grant("1GiB")["id"]

    def complete(line):
        script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            timeout() { "${@:2}"; }  # a loaded machine can take longer than a person would wait
            compopt() { echo files; }
            _gpuadmit "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
        words = line.split(" ")
        file = prefix / "share/bash-completion/completions" / words[0]
        return host.run("bash", "-c", script, file, *words).stdout.split()

    assert complete("gpuadmit res") == ["resize", "resume", "reset"]
    commands = re.findall(r"(?m)^gpuadmit (\w+):$", host.cli("--help-all").stdout)
    assert complete("gpuadmit ") == commands
    assert complete("gpuadmit --json sta") == ["status"]
    assert complete("gpuadmit acquire --me") == ["--mem"]
    assert complete("gpuadmit acquire --mem ") == []
    assert complete("gpuadmit acquire --pack --device ") == ["0", "1", "2"]
    assert complete("gpuadmit drain ") == ["0", "1", "2"]
    assert complete("gpuadmit release ") == [grant_id]
    assert complete("gpuadmit acquire --request-id ") == []
    assert complete("gpuadmit serve ") == complete("gpuadmitd --config ") == ["files"]
    assert complete("gpuadmit run -- ls --me") == []
    assert complete("gpuadmitd --sim") == ["--simulate"]


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="this is not Debian or Ubuntu")
def test_the_package_serves_a_grant_and_keeps_an_edited_config_until_it_is_purged(host):
    package = build_package(host)
    assert package.name.startswith(f"gpuadmit_{VERSION}_")
    depends = host.run("dpkg-deb", "--field", package, "Depends").stdout
    for library in ("libgrpc++", "libsqlite3", "libprometheus-cpp", "libsystemd", "libtoml"):
        assert library in depends
    assert not re.search("nvidia|cuda|-dev", depends)

    system = DebianRoot(host)
    root = system.path
    system.dpkg("--install", package)
    assert (root / "etc/passwd").read_text().startswith("gpuadmit:")
    host.run("systemctl", f"--root={root}", "enable", "gpuadmitd")
    links = root / "etc/systemd/system"
    assert {link.name for link in links.glob("*/*")} == {"gpuadmitd.service", "gpuadmitd.socket"}

    edited = host.config.read_text().replace('# limit = "auto"', 'limit = "64GiB"')
    host.config.write_text(edited)
    host.start(cwd="/")
    assert runs_a_job(host)
    assert host.records()[0]["capacity_bytes"] == 64 * GiB
    host.stop()

    system.dpkg("--remove", "gpuadmit")
    assert (host.config.exists(), host.state.exists()) == (True, True)
    assert list(links.glob("*/*")) == []
    system.dpkg("--purge", "gpuadmit")
    assert (host.config.exists(), host.state.exists()) == (False, False)
