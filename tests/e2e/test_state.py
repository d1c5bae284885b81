"""What a restart remembers, and what becomes of state that cannot be read or written."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from harness import GiB, eventually, rpc_error
from harness.commands import names
from harness.compare import differences
from harness.namespaces import with_boot_id, with_mount

FIXTURES = Path(__file__).with_name("stored")


def generations(host):
    (record,) = host.records()
    return record["backend_health_generation"], record["device_health_generation"]


def refuses_to_start(host, prefix=()):
    return host.run(*prefix, *host.daemon_command(), status=1).stderr


def test_the_first_answer_after_a_crash_counts_every_living_holder(h100):
    kept, doomed = h100.grant("60GiB"), h100.idler()
    h100.grant("10GiB", holder=doomed)
    h100.crash()
    doomed.die()
    h100.gpu_process("1GiB")
    (device,) = h100.start().refusal("30GiB")["devices"]
    assert (device["granted_bytes"], device["foreign_bytes"]) == (60 * GiB, GiB)
    assert (h100.grant_ids(), generations(h100)) == ([kept["id"]], (2, 1))


def test_a_holder_is_still_watched_after_a_restart(h100):
    holder = h100.idler()
    h100.grant("10GiB", holder=holder)
    h100.restart()
    holder.die()
    eventually(lambda: h100.grants() == [])


def test_request_ids_outlast_a_crash(h100):
    live, ended = (h100.api.Acquire(bytes=GiB, request_id=name).grant for name in ("live", "ended"))
    h100.api.Release(grant_id=ended.id)
    h100.restart()
    assert h100.api.Acquire(bytes=GiB, request_id="live").grant.id == live.id
    refusal = h100.api.Acquire(bytes=GiB, request_id="ended").refusal
    assert refusal.reason == refusal.GRANT_ENDED
    assert h100.grant_ids() == [live.id]


def test_a_lease_gets_one_more_ttl_after_a_restart(h100):
    grant = h100.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=600_000).grant
    eventually(lambda: h100.api.ListGrants().grants[0].expires_in_ms < 598_000)
    (restored,) = h100.restart().api.ListGrants().grants
    assert restored.id == grant.id
    assert restored.expires_in_ms > 598_000


def test_a_reboot_ends_every_grant_and_fault_and_keeps_a_drain(host):
    host.start("workstation", prefix=with_boot_id(host, "first"))
    host.grant("1GiB", "--device", 0)
    host.cli("acquire", "--mem", "1GiB", "--device", 0, "--ttl", "1h")
    host.sim("xid", 1, 79)
    host.await_device(1, health="FAULTED")
    host.cli("drain", 2)
    host.sim("driver", "hung")
    host.crash()
    host.start(prefix=with_boot_id(host, "second"))
    assert host.grants() == []
    states = [(device["health"], device["device_health_generation"]) for device in host.devices()]
    assert states == [("HEALTHY", 2), ("HEALTHY", 2), ("DRAINING", 2)]


def test_a_lower_limit_after_a_restart_keeps_grants_and_stops_new_ones(h100):
    grant = h100.grant("60GiB")
    h100.stop()
    h100.start(config='[defaults]\nlimit = "40GiB"')
    assert h100.grant_ids() == [grant["id"]]
    h100.refusal("1GiB")


def test_a_full_disk_refuses_new_grants_and_nothing_else(host):
    host.state.mkdir()
    host.start("workstation", prefix=with_mount(f"-t tmpfs -o size=2m none {host.state}"))
    released, revoked = host.grant("1GiB", "--device", 0), host.grant("1GiB", "--device", 1)
    seen_by_daemon = Path(f"/proc/{host.daemon.pid}/root{host.state}")
    with contextlib.suppress(OSError):
        (seen_by_daemon / "filler").write_bytes(bytes(4 << 20))
    granted = [released["id"], revoked["id"]]
    while (answer := host.api.Acquire(bytes=1, devices=["0"])).HasField("grant"):
        granted.append(answer.grant.id)
    assert answer.refusal.reason == answer.refusal.DEVICE_UNAVAILABLE
    assert "full" in answer.refusal.message
    assert "full" in host.json("status")["store_problem"]
    assert host.grant_ids() == granted

    host.cli("release", released["id"])
    host.sim("xid", 1, 79)
    host.await_device(1, health="FAULTED", granted_bytes=0)
    assert len(host.records()) == 3

    (seen_by_daemon / "filler").unlink()
    eventually(lambda: host.json("status")["store_problem"] == "")
    granted.append(host.grant("1GiB")["id"])
    shutil.copytree(seen_by_daemon, host.state, dirs_exist_ok=True)
    host.restart()
    assert (host.grant_ids(), host.device(1)["health"]) == (granted[2:], "FAULTED")


def test_generations_faults_and_drains_are_stored_on_a_full_disk(host):
    host.state.mkdir()
    host.start("workstation", prefix=with_mount(f"-t tmpfs -o size=2m none {host.state}"))
    seen_by_daemon = Path(f"/proc/{host.daemon.pid}/root{host.state}")

    def fill_disk():
        with contextlib.suppress(OSError), (seen_by_daemon / "filler").open("ab", 0) as filler:
            while True:
                filler.write(bytes(4096))

    fill_disk()
    while (answer := host.api.Acquire(bytes=1, devices=["0"])).HasField("grant"):
        host.api.Release(grant_id=answer.grant.id)
    for generation in (2, 3):
        host.cli("attach", "--was-reset", 0)
        assert host.device(0)["device_health_generation"] == generation
        fill_disk()
    host.sim("xid", 1, 79)
    host.await_device(1, health="FAULTED")
    fill_disk()
    host.cli("drain", 2)
    status = host.json("status")
    assert "full" in status["store_problem"]
    assert status["warnings"] == []

    shutil.copytree(seen_by_daemon, host.state, dirs_exist_ok=True)
    host.restart()
    states = [(device["health"], device["device_health_generation"]) for device in host.devices()]
    assert states == [("HEALTHY", 3), ("FAULTED", 1), ("DRAINING", 1)]


def limit_file_size(host, size):
    host.run("prlimit", "--pid", host.daemon.pid, f"--fsize={size}:")


def test_a_generation_that_cannot_be_stored_is_not_published(h100):
    h100.grant("1GiB")
    limit_file_size(h100, 1)
    with rpc_error("FAILED_PRECONDITION", "stored"):
        h100.api.Attach(was_reset=["0"])
    h100.await_device(health="UNKNOWN", device_health_generation=1, granted_bytes=0)
    assert generations(h100) == (1, 1)
    limit_file_size(h100, "unlimited")
    h100.await_device(health="HEALTHY", device_health_generation=2)
    assert (generations(h100.restart()), h100.grants()) == ((2, 2), [])


def test_a_drain_or_fault_that_cannot_be_stored_says_so(host):
    host.start("workstation")
    limit_file_size(host, 1)
    host.sim("xid", 1, 79)
    host.await_device(1, health="FAULTED")
    (warning,) = host.json("status")["warnings"]
    assert "not stored" in warning
    with rpc_error("FAILED_PRECONDITION", "stored"):
        host.api.Drain(device="2")
    assert host.device(2)["health"] == "DRAINING"
    limit_file_size(host, "unlimited")
    eventually(lambda: host.json("status")["warnings"] == [])
    health = [device["health"] for device in host.restart().devices()]
    assert health == ["HEALTHY", "FAULTED", "DRAINING"]


def test_a_read_only_state_directory_is_a_clear_error(h100):
    grant = h100.grant("1GiB")
    h100.stop()
    read_only = with_mount(f"--bind -o ro {h100.state} {h100.state}")
    message = refuses_to_start(h100, read_only)
    assert names(message, "writable", h100.state)
    printed = h100.run(*read_only, "gpuadmitd", "--state-dir", h100.state, "--print-records")
    assert len(json.loads(printed.stdout)["records"]) == 1
    assert h100.start().grant_ids() == [grant["id"]]


def test_the_state_directory_may_have_any_name(host):
    host.state = host.folder / "a?b#c%41"
    grant = host.start().grant("1GiB")
    assert host.restart().grant_ids() == [grant["id"]]
    assert (host.state / "state.db").exists()


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in half": lambda data: data[: len(data) // 2],
    "without its last page": lambda data: data[:-1024],
    "overwritten": lambda data: b"not a database\n" * 1000,
    "zeroed past its header": lambda data: data[:100] + bytes(len(data) - 100),
    "changed inside a row": lambda data: data.replace(b"precious", b"precioux"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_is_kept_and_never_taken_for_an_empty_one(h100, damage):
    h100.cli("attach", "--was-reset", 0)
    h100.grant("10GiB", "--label", "precious")
    h100.stop()
    database = h100.state / "state.db"
    damaged = DAMAGE[damage](database.read_bytes())
    database.write_bytes(damaged)
    message = refuses_to_start(h100)
    assert names(message, database, "damaged")
    assert database.read_bytes() == damaged

    h100.run(*message.split("run: ")[1].split())
    assert damaged in [path.read_bytes() for path in h100.state.glob("state.db.old*")]
    backend, device = generations(h100.start())
    assert (h100.grants(), backend) == ([], 2)
    assert device >= 2


@pytest.mark.parametrize("damaged", [["generations"], ["generations", "state.db"]], ids="+".join)
def test_starting_afresh_never_gives_out_a_grant_id_again(h100, damaged):
    for _ in range(2):
        h100.cli("attach", "--was-reset", 0)
    old = h100.grant("1GiB")["id"]
    h100.stop()
    for name in damaged:
        (h100.state / name).write_text("[damaged")
    said = h100.run("gpuadmitd", "--state-dir", h100.state, "--start-afresh").stdout
    new = h100.start().grant("1GiB")["id"]
    assert not h100.api.Release(grant_id=old).released
    assert h100.grant_ids() == [new]
    assert ("lost" in said) == ("state.db" in damaged)
    if "state.db" not in damaged:
        assert generations(h100) == (2, 3)


def test_a_deleted_database_is_not_taken_for_a_first_start(h100):
    h100.stop()
    (h100.state / "state.db").unlink()
    assert "--start-afresh" in refuses_to_start(h100)


def test_a_newer_schema_is_refused_and_left_alone(h100):
    h100.stop()
    database = h100.state / "state.db"
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = database.read_bytes()
    assert "version 99" in refuses_to_start(h100)
    assert database.read_bytes() == before


@pytest.mark.parametrize("schema", ["schema-1"])
def test_state_that_a_release_stored_opens_whole(host, schema):
    """stored/write.py made each of these folders, with the release that began its schema."""
    shutil.copytree(FIXTURES / schema, host.state)
    stored = json.loads((host.state / "expected.json").read_text())
    host.start("workstation", prefix=with_boot_id(host, "fixture"))
    now = {
        "records": host.records("--all")[: len(stored["records"])],
        "events": host.events()[: len(stored["events"])],
        "grants": host.grants(),
        "devices": host.devices(),
    }
    assert differences(stored, now) == {}
    refusal = host.api.Acquire(
        bytes=GiB, lease_only=True, ttl_ms=3_600_000, request_id="ended"
    ).refusal
    assert refusal.reason == refusal.GRANT_ENDED
