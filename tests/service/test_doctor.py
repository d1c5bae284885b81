"""Each finding of `gpuadmit doctor`."""

import ctypes.util
import json
import shutil
import signal

import pytest

from harness import BIN, GiB, gpu, machine
from harness.commands import names
from harness.users import BOB, as_user


def finding(host, level, check, *words, status, **options):
    (only,) = host.findings(check, *words, level=level, status=status, **options)
    return only


def test_a_sound_host_has_only_the_warning_that_it_is_simulated(h100):
    found = h100.json("doctor")["findings"]
    assert ["{level} {check}".format(**one) for one in found] == [
        "OK socket",
        "OK permissions",
        "WARNING driver",
        "OK device",
        "OK classes",
        "OK config",
    ]
    assert "SIMULATED" in found[2]["message"]
    assert "warning  driver: the GPUs are SIMULATED\n" in h100.cli("doctor").stdout


def test_without_a_daemon_it_says_how_to_start_one(host):
    assert "systemctl enable --now gpuadmitd" in finding(host, "PROBLEM", "socket", status=5)


def test_the_socket_of_a_dead_daemon_points_to_the_journal(h100):
    h100.crash()
    assert "journalctl -u gpuadmitd" in finding(h100, "PROBLEM", "socket", status=5)


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver here")
def test_a_missing_driver_is_found_without_a_daemon(host):
    message = finding(host, "PROBLEM", "driver", "--config", host.config, status=5)
    assert "libnvidia-ml.so.1" in message


def test_a_daemon_that_does_not_answer_does_not_hang_the_doctor(h100):
    h100.daemon.send_signal(signal.SIGSTOP)
    try:
        assert "journalctl" in finding(h100, "PROBLEM", "socket", status=5)
    finally:
        h100.daemon.send_signal(signal.SIGCONT)


def test_a_service_that_fails_behind_its_socket_does_not_hang_the_doctor(host, systemd):
    doctor = host.spawn("gpuadmit", "doctor")
    systemd.listener.settimeout(30)
    systemd.listener.accept()[0].close()
    systemd.listener.close()
    done = doctor.finish(timeout=20)
    assert done.returncode == 5
    assert "journalctl -u gpuadmitd" in done.stdout


def test_another_user_is_told_what_they_may_not_do(shared):
    host = shared.start()
    assert "not an admin" in finding(host, "OK", "permissions", status=0, **as_user(BOB))
    host.config.chmod(0o600)
    assert names(finding(host, "WARNING", "config", status=0, **as_user(BOB)), "read", host.config)
    host.socket.chmod(0o600)
    assert str(host.socket) in finding(host, "PROBLEM", "permissions", status=5, **as_user(BOB))


def test_a_client_of_another_version_says_to_restart_the_daemon(h100):
    version = h100.cli("--version").stdout.split()[1].encode()
    newer = (BIN / "gpuadmit").read_bytes().replace(version + b"\0", b"9" + version[1:] + b"\0")
    path = h100.write("newer", newer)
    path.chmod(0o755)
    found = json.loads(h100.run(path, "doctor", "--json").stdout)["findings"]
    (warning,) = (one for one in found if (one["level"], one["check"]) == ("WARNING", "daemon"))
    assert names(warning["message"], version.decode(), f"9{version.decode()[1:]}")
    assert "systemctl restart gpuadmitd" in warning["advice"]


def test_a_mismatched_driver_is_a_problem(h100):
    h100.stop()
    h100.sim("driver", "mismatched")
    h100.start()
    assert "reboot" in finding(h100, "PROBLEM", "driver", status=1)
    assert "UNKNOWN" in finding(h100, "PROBLEM", "device", status=1)


def test_while_detached_it_says_to_attach_and_leaves_the_driver_closed(h100):
    h100.cli("detach")
    assert "gpuadmit attach" in finding(h100, "PROBLEM", "driver", status=1)
    assert "driver" in finding(h100, "WARNING", "config", status=1)


def test_a_drained_or_faulted_gpu_comes_with_the_command_that_helps(h100):
    h100.cli("drain", 0)
    assert "gpuadmit resume 0" in finding(h100, "WARNING", "device", status=0)
    h100.sim("xid", 0, 119)
    h100.await_device(health="FAULTED")
    message = finding(h100, "PROBLEM", "device", status=1)
    assert "119" in message
    assert "gpuadmit reset 0" in message


def test_memory_used_without_a_grant_is_a_warning(h100):
    h100.gpu_process("6GiB")
    assert "6.0 GiB" in finding(h100, "WARNING", "use", status=0)


def test_estimated_terms_and_a_gpu_in_mig_mode_are_warnings(host):
    host.start(machine(gpu("t4"), gpu(mig=True)))
    assert names(finding(host, "WARNING", "classes", status=0), "discrete", "gpuadmit calibrate")
    assert "MIG" in finding(host, "WARNING", "device", status=0)


def test_a_table_that_matches_no_gpu_is_a_warning(host):
    host.start(config='[[device]]\nmatch = "GPU-0000"')
    assert f"{host.config}:4: device.match" in finding(host, "WARNING", "config", status=0)


def test_a_config_or_class_broken_since_the_start_is_a_problem(h100):
    h100.configure(config="[defaults]\nhedroom = 1")
    assert f"{h100.config}:4: defaults.hedroom" in finding(h100, "PROBLEM", "config", status=1)
    h100.configure(config='class_dir = "classes"')
    broken = h100.write("classes/mine/HARDWARE.toml", "[memory]\nunified = 1")
    assert str(broken) in finding(h100, "PROBLEM", "config", status=1)


def test_a_disk_that_takes_no_more_is_a_problem(h100):
    h100.run("prlimit", "--pid", h100.daemon.pid, "--fsize=1:")
    h100.cli("acquire", "--mem", GiB, "--ttl", "1h", status=None)
    assert "space" in finding(h100, "PROBLEM", "state", status=1)
    h100.run("prlimit", "--pid", h100.daemon.pid, "--fsize=unlimited:")


def test_the_client_alone_says_that_it_could_not_check_the_config(h100):
    alone = shutil.copy(BIN / "gpuadmit", h100.folder)
    done = h100.run(alone, "doctor", "--json", env={"PATH": str(h100.folder)})
    last = json.loads(done.stdout)["findings"][-1]
    assert (last["level"], last["check"]) == ("WARNING", "config")
    assert "gpuadmitd" in last["message"]
