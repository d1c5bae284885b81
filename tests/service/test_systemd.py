"""The units, and what the daemon and systemd tell each other."""

import configparser
import json
import re
import select
import socket
import time
from pathlib import Path

import pytest

from harness import BIN, ROOT, GiB, MiB, eventually
from harness.commands import granted

UNITS = ROOT / "systemd"
WATCHDOG = {"WATCHDOG_USEC": "150000"}


@pytest.mark.parametrize(("folder", "count"), [(".", 4), ("user", 1)])
def test_the_units_verify_cleanly(host, folder, count):
    units = [
        host.write(
            f"units/{unit.name}",
            re.sub(r"(?m)^(Exec\w+=)(?=gpuadmit)", rf"\1{BIN}/", unit.read_text()),
        )
        for unit in (UNITS / folder).glob("*.s[eo]*")
    ]
    words = ["--user"] if folder == "user" else []
    env = {"XDG_RUNTIME_DIR": str(host.folder)}
    done = host.run("systemd-analyze", "verify", "--man=no", *words, *units, env=env)
    assert len(units) == count
    assert "gpuadmit" not in done.stdout + done.stderr


def test_the_service_has_an_exposure_of_at_most_two_and_a_half(host):
    done = host.run("systemd-analyze", "security", "--offline=true", UNITS / "gpuadmitd.service")
    assert float(re.search(r"Overall exposure level .*: (\d+\.\d)", done.stdout)[1]) <= 2.5


def test_the_hardening_hides_no_gpu_and_no_process_and_the_socket_folder_stays():
    unit = configparser.ConfigParser(strict=False)
    unit.read(UNITS / "gpuadmitd.service")
    blinding = "PrivateDevices ProtectClock DevicePolicy DeviceAllow ProtectProc ProcSubset"
    blinding += " PrivatePIDs PrivateUsers PrivateNetwork MemoryDenyWriteExecute DynamicUser"
    assert [key for key in blinding.split() if key in unit["Service"]] == []
    assert unit["Service"]["RuntimeDirectoryPreserve"] == "yes"


def test_a_client_waits_on_the_socket_through_a_restart(host, systemd):
    systemd.start()
    before = host.grant("60GiB")
    inode = host.socket.stat().st_ino
    host.stop()

    client = host.spawn("gpuadmit", "acquire", "--json", "--mem", "10GiB", "--ttl", "1h")
    eventually(lambda: select.select([systemd.listener], [], [], 0)[0])
    systemd.start()
    after = granted(client)
    assert host.grant_ids() == [before["id"], after["id"]]
    assert host.socket.stat().st_ino == inode


def test_activation_takes_only_a_listening_unix_socket(host, systemd):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as wrong:
        systemd.launch(stdin=wrong)
    assert host.await_exit() == 1
    assert "stream socket" in host.log()


def test_ready_comes_only_after_the_records_are_frozen_and_the_grants_recovered(host, systemd):
    systemd.start()
    host.grant("60GiB")
    host.crash()
    host.configure(config="", interval="1m")
    host.sim("hang", 0)

    systemd.launch()
    with pytest.raises(TimeoutError):
        systemd.expect("READY=1", timeout=1)
    host.sim("unhang", 0)
    systemd.expect("READY=1")
    stored = json.loads(host.run(*host.daemon_command("--print-records")).stdout)["records"]
    assert [record["backend_health_generation"] for record in stored] == [1, 2]
    assert systemd.expect("STATUS=").startswith("STATUS=SIMULATED: 1 of 1 GPUs granting, 1 grant")


@pytest.mark.parametrize("driver", ["absent", "mismatched"])
@pytest.mark.parametrize("first_start", [True, False], ids=["first start", "later start"])
def test_it_is_ready_and_keeps_trying_while_the_driver_is_not(host, systemd, driver, first_start):
    systemd.start()
    host.stop()
    host.sim("driver", driver)
    if first_start:
        host.state = host.folder / "new"

    systemd.start()
    assert re.search("0 of [01] GPUs granting.*; .*(driver|NVML)", systemd.expect("STATUS="))
    host.sim("driver", "loaded")
    systemd.expect("1 of 1 GPUs granting")


def test_the_status_line_follows_the_ledger_and_stopping_is_announced(host, systemd):
    systemd.start(env=WATCHDOG)
    host.grant("60GiB")
    host.waiter("60GiB")
    assert "1 of 1 GPUs granting, 1 grant" in systemd.expect(", 1 waiting")
    systemd.unread()
    host.daemon.terminate()
    systemd.expect("STOPPING=1")
    assert host.await_exit() == 0


def test_the_watchdog_goes_unfed_while_the_ledger_hangs(host, systemd):
    systemd.start(env=WATCHDOG)
    for _ in range(3):
        systemd.expect("WATCHDOG=1")

    def starves():
        try:
            return not systemd.expect("WATCHDOG=1", timeout=1)
        except TimeoutError:
            return True

    host.cli("detach")
    with host.dead_disk():
        host.spawn("gpuadmit", "attach", "--was-reset", 0)
        eventually(starves)
        assert len(host.records()) == 1
    systemd.expect("WATCHDOG=1")


def test_a_systemd_that_does_not_read_stalls_no_admission(host, systemd):
    systemd.start(env={"WATCHDOG_USEC": "3000"})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(systemd.inbox.getsockname())
        if int(Path("/proc/sys/net/unix/max_dgram_qlen").read_text()) > 100:
            pytest.skip("the daemon's send buffer fills first here, which cannot be seen")
        eventually(lambda: not select.select([], [sender], [], 0)[1])
    assert host.grant("1GiB")["bytes"] == GiB


def test_lines_reach_the_journal_with_their_priorities(host, systemd):
    host.configure(config='log_level = "debug"\n[[device]]\nmatch = "GPU-0000"')
    stream = host.log_file.stat()
    systemd.start(env={"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"})
    host.grant("1GiB", "--label", "forged\n<0>emergency")
    host.sim("xid", 0, 119)
    host.await_device(health="FAULTED")
    host.stop()

    lines = host.log().splitlines()
    assert all(re.match("<[3467]>[^<]", line) for line in lines), lines
    for start, text in {
        "<7>": "forged",
        "<6>": "ready on",
        "<4>": "matches no GPU",
        "<3>": "FAULTED",
    }.items():
        assert any(line.startswith(start) and text in line for line in lines), (start, text)


def test_the_reason_for_not_starting_is_an_error_in_the_journal(host, systemd):
    host.configure(config="mistake = 1")
    stream = host.log_file.stat()
    systemd.launch(env={"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"})
    assert host.await_exit() == 1
    assert host.log().startswith(f"<3>gpuadmitd: {host.config}:3: daemon.mistake")


def test_a_blocked_log_stalls_neither_admission_nor_stopping(host, systemd):
    host.configure(config='log_level = "debug"')
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        systemd.start(stderr=writer)
        # More lines than the socket and the log's own queue hold together.
        for _ in range(700):
            grant = host.api.Acquire(bytes=MiB).grant
            assert host.api.Release(grant_id=grant.id).released
        assert not select.select([], [writer], [], 0)[1]
        host.stop()


def test_a_client_waits_its_turn_at_a_full_backlog(host, systemd):
    systemd.listener.listen(0)
    with socket.socket(socket.AF_UNIX) as first:
        first.connect(str(host.socket))
        client = host.spawn("gpuadmit", "status")
        time.sleep(0.5)  # nothing shows that it has tried; too short a pause only makes this pass
        systemd.start()
        assert client.finish().returncode == 0
