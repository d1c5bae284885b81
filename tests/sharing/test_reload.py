"""`gpuadmit reload` and SIGHUP."""

import errno
import json
import os
import signal

import pytest

from harness import H100_GRANTABLE, GiB, eventually
from harness.commands import names, run
from harness.users import ALICE, as_user

QUOTA = '[access]\ndefault_quota = "{}"\n'


def test_a_raised_quota_serves_the_waiter_and_a_lowered_one_ends_no_grant(host):
    first = host.start("h100", QUOTA.format("30GiB")).grant("20GiB")
    waiter = host.waiter("20GiB")
    assert host.configure(config=QUOTA.format("40GiB")).json("reload") == {
        "config_file": str(host.config),
        "awaiting_restart": [],
        "warnings": [],
    }
    assert waiter.finish().returncode == 0
    host.configure(config=QUOTA.format("2GiB")).cli("reload")
    assert [(grant["bytes"], grant["recall"]) for grant in host.grants()] == [(20 * GiB, None)] * 2
    assert host.refusal("1GiB")["reason"] == "QUOTA"
    assert host.json("resize", first["id"], "10GiB")["grant"]["bytes"] == 10 * GiB
    assert host.json("status")["backend_health_generation"] == 1


def test_sighup_reloads_and_logs_a_file_that_it_refuses(h100):
    h100.configure(config=QUOTA.format("2GiB")).daemon.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded by SIGHUP" in h100.log())
    h100.configure(config=QUOTA.format("lots")).daemon.send_signal(signal.SIGHUP)
    eventually(lambda: f"{h100.config}:4: " in h100.log())
    assert h100.refusal("3GiB", status=4)["reason"] == "QUOTA"


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("[queue", ":5: "),
        ("[queue]\nfairshare = true", ":6: queue.fairshare: "),
        ('[queue]\nplacement = "tight"', ":6: queue.placement: "),
        ('[defaults]\nlimit = "900GiB"', ":6: limit: "),
        ('[[device]]\nmatch = "GPU-"\nusers = []', ":7: device.users: is empty"),
        ('[[device]]\nmatch = "GPU-"\nusers = "ann, bo"', "is not one name"),
        ("max_time = 0", ":5: access.max_time: "),
        ("priority_ceilings = { root = 1, 0 = 2 }", "is a second ceiling"),
    ],
)
def test_a_bad_file_changes_nothing_and_names_the_line(h100, rest, cause):
    rest = rest.replace("GPU-", h100.device()["uuid"])
    message = h100.configure(config=QUOTA.format("2GiB") + rest).cli("reload", status=1).stderr
    assert str(h100.config) in message
    assert cause in message
    assert h100.grant("40GiB")


def test_a_file_that_has_gone_changes_nothing(host):
    host.start("h100", QUOTA.format("2GiB")).config.unlink()
    assert names(host.cli("reload", status=1).stderr, str(host.config), os.strerror(errno.ENOENT))
    assert host.refusal("3GiB", status=4)["reason"] == "QUOTA"


def test_what_is_frozen_is_named_and_waits_for_a_restart_even_through_a_reset(host):
    records = host.start("8xh100").records()
    uuid = records[3]["uuid"]
    frozen = f'[defaults]\nheadroom = "9GiB"\n[[device]]\nmatch = "{uuid}"\nenabled = false\n'
    host.configure(config=frozen + QUOTA.format("2GiB"))
    for _ in range(2):
        assert host.json("reload")["awaiting_restart"] == [
            "enabled of GPU 3",
            "headroom of GPU 0,1,2,3,4,5,6,7",
        ]
    assert host.records() == records
    assert host.refusal("3GiB", status=4)["reason"] == "QUOTA"
    assert names(host.cli("status").stdout, "restart", "enabled of GPU 3")
    host.sim("exec", "gpuadmit", "reset", 0)
    assert host.device()["grantable_bytes"] == H100_GRANTABLE
    assert host.restart().device()["grantable_bytes"] < H100_GRANTABLE - 8 * GiB
    assert host.json("status")["warnings"] == []


def test_a_frozen_change_that_is_taken_back_waits_no_more(h100):
    assert h100.configure(config='[defaults]\nlimit = "9GiB"').json("reload")["awaiting_restart"]
    assert h100.configure(config="").json("reload")["awaiting_restart"] == []


def test_the_interval_the_log_level_and_the_limits_apply_at_once(host):
    host.start("h100", interval="1h").gpu_process("5GiB")
    host.configure(config='log_level = "debug"\n[limits]\nwatchers_per_user = 1').cli("reload")
    host.gpu_process("7GiB")
    eventually(lambda: "uses 7.0 GiB" in host.log())
    grant = host.grant("1GiB")
    watch = host.api.WatchGrant(grant_id=grant["id"])
    next(watch)
    assert host.api.WatchGrant(grant_id=grant["id"]).code().name == "RESOURCE_EXHAUSTED"


def test_a_waiter_keeps_its_place_through_a_restart_after_its_limits_were_lowered(host):
    held = host.start("h100").grant("70GiB")
    job = run(host, "--grace", "5m", "--", "true", mem="70GiB")
    eventually(host.waiters)
    host.configure(config='[access]\nmax_grace = "1m"').restart().cli("release", held["id"])
    assert job.finish().returncode == 0


def test_only_an_admin_may_reload_and_the_admin_group_changes_for_open_connections(shared):
    shared.start("h100", '[access]\nadmin_group = "62001"')
    assert "an admin" in shared.cli("reload", status=1, **as_user(ALICE)).stderr
    watch = shared.spawn("gpuadmit", "status", "--watch", "--json", **as_user(ALICE, [62001]))
    assert json.loads(watch.line())["caller_is_admin"]
    shared.configure(config="").cli("reload", **as_user(ALICE, [62001]))
    eventually(lambda: json.loads(watch.line())["caller_is_admin"] is False)
