"""`gpuadmitd --user`, on a host of its own whose /run is empty."""

import json
import sys

import pytest

from harness import ROOT, GiB, eventually
from harness.namespaces import unshare
from harness.users import ALICE, BOB

SYSTEM = ("gpuadmitd", "--simulate", "8xh100", "--config", "/dev/null", "--state-dir", "/run/state")


class Workstation:
    def __init__(self, host):
        self.host = host
        script = "mount -t tmpfs -o mode=755 none /run && echo up && exec sleep infinity"
        keeper = host.spawn("unshare", "--mount", "--net", "sh", "-c", script)
        assert keeper.line() == "up"
        self.root = ["nsenter", f"--target={keeper.pid}", "--mount", "--net"]
        for uid in (ALICE, BOB):
            host.run(
                *self.root, "install", "-d", "-m700", f"-o{uid}", f"/run/user/{uid}", self.home(uid)
            )

    def home(self, uid=ALICE):
        return self.host.folder / f"home{uid}"

    def as_(self, uid=ALICE, **variables):
        variables = {"HOME": self.home(uid), "PATH": self.host.env["PATH"]} | variables
        words = [f"{name}={value}" for name, value in variables.items()]
        return [*self.root, f"--setuid={uid}", f"--setgid={uid}", "env", "-i", *words]

    def start(self, *command):
        daemon = self.host.spawn(*command)
        eventually(lambda: "ready on" in daemon.line(daemon.stderr))
        return daemon

    def own(self, uid=ALICE, **variables):
        return [*self.as_(uid, **variables), "gpuadmitd", "--user", "--simulate", "h100"]

    def status(self, **variables):
        done = self.host.run(*self.as_(**variables), "gpuadmit", "status", "--json")
        return json.loads(done.stdout)


@pytest.fixture
def station(shared):
    unshare("--mount", "--net")
    return Workstation(shared)


def test_it_lives_in_the_xdg_places_where_the_clients_find_it(station):
    host, home = station.host, station.home()
    config = host.write(home / ".config/gpuadmit/config.toml", "")
    station.start(*station.own())
    assert (home / ".local/state/gpuadmit/simulated/state.db").exists()
    host.run(*station.as_(), "gpuadmit", "run", "--mem", "50%", "--", "true")
    config.write_text('[access]\ndefault_quota = "2GiB"')
    assert str(config) in host.run(*station.as_(), "gpuadmit", "reload").stdout
    host.run(*station.as_(), "gpuadmit", "acquire", "--mem", "3GiB", status=4)
    assert station.status()["class_dir"] == f"{home}/.config/gpuadmit/classes"
    host.run(*station.as_(), "gpuadmit", "doctor")
    host.run(*station.as_(BOB), "gpuadmit", "status", status=5)

    script = "import gpuadmit; print(gpuadmit.acquire('1GiB').bytes)"
    python = [*station.root, "env", "-u", "GPUADMIT_SOCKET", f"XDG_RUNTIME_DIR=/run/user/{ALICE}"]
    assert host.run(*python, sys.executable, "-c", script, cwd=ROOT).stdout == f"{GiB}\n"


@pytest.mark.parametrize("is_running", [False, True])
def test_the_doctor_finds_a_mistake_in_its_config(station, is_running):
    if is_running:
        station.start(*station.own())
    config = station.host.write(station.home() / ".config/gpuadmit/config.toml", "[queue]\nhld = 1")
    done = station.host.run(
        *station.as_(), "gpuadmit", "doctor", "--json", status=1 if is_running else 5
    )
    assert f"{config}:2: queue.hld" in done.stdout


def test_the_xdg_variables_move_them_unless_they_are_relative(station):
    home = station.home()
    places = {"XDG_RUNTIME_DIR": home, "XDG_STATE_HOME": home / "s", "XDG_CONFIG_HOME": "relative"}
    station.host.write(home / ".config/gpuadmit/config.toml", '[access]\nadmin_group = "no-such"')
    station.start(*station.own(**places))
    assert (home / "gpuadmit/gpuadmit.sock").is_socket()
    assert (home / "s/gpuadmit/simulated/state.db").exists()
    assert "no-such" in station.status(**places)["warnings"][0]


def test_without_a_runtime_folder_it_says_what_to_set(station):
    done = station.host.run(*station.own(XDG_RUNTIME_DIR="/run/missing"), status=1)
    assert "XDG_RUNTIME_DIR" in done.stderr


def test_beside_a_system_daemon_it_declines_but_not_beside_its_stale_socket(station):
    system = station.start(*station.root, *SYSTEM)
    done = station.host.run(*station.own(), status=1)
    assert "system daemon" in done.stderr
    assert len(station.status()["devices"]) == 8
    system.die()
    station.start(*station.own())
    assert len(station.status()["devices"]) == 1


def test_it_gives_way_to_a_system_daemon_that_comes_later(station):
    own = station.start(*station.own())
    station.start(*station.root, *SYSTEM)
    assert len(station.status()["devices"]) == 8
    done = own.finish()
    assert done.returncode == 1
    assert "system daemon" in done.stderr


def test_two_users_cannot_each_have_one_for_the_same_gpus(station):
    host = station.host.start("h100")
    for path in (host.folder / "socket.sim").iterdir():
        path.chmod(0o666)

    def on_the_driver(uid):
        return [
            *station.as_(uid),
            "gpuadmit-sim",
            "--socket",
            host.socket,
            "exec",
            "gpuadmitd",
            "--user",
        ]

    first = station.start(*on_the_driver(ALICE))
    assert "another `gpuadmitd --user` runs" in host.run(*on_the_driver(BOB), status=1).stderr
    first.terminate()
    assert first.finish().returncode == 0
    station.start(*on_the_driver(BOB))
