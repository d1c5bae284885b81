"""Starting and stopping the daemon by hand."""

import ctypes.util
import signal
import socket
import stat
from pathlib import Path

import pytest

from harness import eventually
from harness.commands import names
from harness.processes import children_of


def another(host, path, state):
    places = ("--config", host.config, "--socket", path, "--state-dir", state)
    return host.run("gpuadmitd", *places, "--simulate", "h100", status=1).stderr


def test_a_second_daemon_on_the_same_socket_is_refused(h100):
    assert f"listens on {h100.socket}" in another(h100, h100.socket, h100.folder / "other")
    assert h100.grant("1GiB")
    assert not (h100.folder / "other").exists()


def test_a_second_daemon_on_the_same_state_directory_is_refused(h100):
    message = another(h100, h100.folder / "other", h100.state)
    assert names(message, "another gpuadmitd", h100.state)
    assert not (h100.folder / "other").exists()
    assert h100.records()[0]["backend_health_generation"] == 1


def test_a_daemon_started_by_hand_leaves_the_socket_of_systemd_alone(host, systemd):
    systemd.listener.listen(0)
    with socket.socket(socket.AF_UNIX) as fills_the_backlog:
        fills_the_backlog.connect(str(host.socket))
        assert names(another(host, host.socket, host.state), "socket unit", host.socket)
    assert host.socket.is_socket()


def test_the_socket_of_a_killed_daemon_is_replaced(h100):
    h100.crash()
    assert h100.socket.is_socket()
    assert h100.start().grant("1GiB")


def test_a_file_in_the_place_of_the_socket_is_kept(host):
    host.socket.write_text("precious")
    assert names(another(host, host.socket, host.state), "--socket", host.socket)
    assert host.socket.read_text() == "precious"


def test_everyone_can_reach_the_socket_whatever_the_umask(host):
    host.socket = host.folder / "run/gpuadmit/socket"
    host.start(umask=0o077)
    assert stat.S_IMODE(host.socket.stat().st_mode) == 0o666
    assert stat.S_IMODE(host.socket.parent.stat().st_mode) == 0o755


def test_only_the_daemon_can_open_a_state_directory_that_it_made(h100):
    assert stat.S_IMODE(h100.state.stat().st_mode) == 0o700


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_keeps_the_grants(h100, number):
    grant = h100.grant("60GiB")
    waiting = h100.api.future("Acquire", bytes=grant["bytes"], wait_ms=60_000)
    eventually(h100.waiters)
    probes = h100.probes()
    h100.daemon.send_signal(number)
    assert h100.await_exit() == 0
    refusal = waiting.result().refusal
    assert refusal.reason == refusal.CLOSING
    assert not h100.socket.exists()
    assert probes
    assert not any(Path(f"/proc/{pid}").exists() for pid in probes)
    assert h100.start().grant_ids() == [grant["id"]]


def test_sigterm_stops_a_daemon_that_still_waits_for_the_driver(host, systemd):
    systemd.start()
    host.stop()
    host.configure(config="", interval="1m")
    host.sim("driver", "hung")
    systemd.launch()
    eventually(lambda: children_of(host.daemon.pid))
    host.stop()
    assert "READY=1" not in systemd.unread()


def test_a_driver_upgrade_as_the_manual_gives_it_ends_healthy_in_a_new_generation(h100):
    h100.cli("drain", 0)
    h100.cli("detach")
    h100.sim("driver", "mismatched")
    h100.sim("driver", "loaded", "590.44.01")
    h100.cli("attach")
    h100.cli("resume", 0)
    h100.await_device(health="HEALTHY", device_health_generation=2)


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver here")
def test_without_a_driver_it_exits_and_names_the_simulator(host):
    places = ("--config", host.config, "--socket", host.socket, "--state-dir", host.state)
    # The second start must not take the first one's traces for a GPU that it has seen.
    for _ in range(2):
        last = host.run("gpuadmitd", *places, status=1).stderr.splitlines()[-1]
        assert "libnvidia-ml.so.1" in last
        assert "--simulate" in last
    assert not host.socket.exists()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--simulat", "h100"], 2, 'there is no option "--simulat"; the nearest is "--simulate"'),
        (["--config"], 2, "--config"),
        (["--config", ""], 2, "--config: must not be empty"),
        (["--check-config", "--print-records"], 2, "excludes"),
        (["h100"], 2, "h100"),
        (["--config", "missing.toml"], 1, "--config: missing.toml: No such file"),
        (["--config", "."], 1, "--config: .: Is a directory"),
        (["--simulate", "h1000"], 1, "the shipped machines are 8xh100"),
        (["--socket", "s" * 108], 1, "has 108 bytes, and must have 1 to 107"),
        (["--socket", "config.toml/socket"], 1, "--socket"),
        (["--state-dir", "config.toml"], 1, "--state-dir"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
def test_a_bad_flag_gets_one_line_that_names_it(host, words, status, message):
    usual = host.daemon_command()[1:]
    flags = dict(zip(usual[::2], usual[1::2], strict=True))
    rest = [word for pair in flags.items() if pair[0] not in words for word in pair]
    done = host.run("gpuadmitd", *rest, *words, status=status, cwd=host.folder)
    [line] = done.stderr.splitlines()
    assert line.startswith("gpuadmitd: ")
    assert message in line
