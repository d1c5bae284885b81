"""Who may do what, with real second users."""

import os
import socket

import pytest

from harness import GiB, eventually
from harness.commands import names
from harness.namespaces import own_pids
from harness.users import ALICE, BOB, CAROL, as_user, call_as, needs_root

pytestmark = needs_root

ADMINS = 61100
CHANGES = [("release",), ("renew",), ("resize", "1GiB"), ("ready",), ("idle",), ("busy",)]
MAINTENANCE = [("drain", 0), ("resume", 0), ("reset", 0), ("detach",), ("attach",)]


def lease(host, uid, size, *words, **options):
    return host.json("acquire", "--mem", size, "--ttl", "1h", *words, **as_user(uid), **options)


def denial(host, who, *words):
    return host.cli(*words, status=1, **who).stderr


def test_another_user_may_read_my_grant_but_not_change_it(shared):
    host = shared.start()
    grant = lease(host, ALICE, "10GiB")["grant"]
    for command, *rest in CHANGES:
        message = denial(host, as_user(BOB), command, grant["id"], *rest)
        assert names(message, ALICE, "owner", "admin")

    [seen] = host.json("grants", **as_user(BOB))["grants"]
    assert (seen["uid"], seen["bytes"]) == (ALICE, 10 * GiB)
    for command in ("status", "records", "events"):
        host.cli(command, **as_user(BOB))
    for command, *rest in reversed(CHANGES):
        host.cli(command, grant["id"], *rest, **as_user(ALICE))
    assert host.grants() == []


def test_the_api_answers_another_user_with_permission_denied(h100):
    mine = {"grant_id": h100.grant("1GiB")["id"]}
    calls = [(name, mine) for name in ("Release", "Renew", "MarkReady", "SetIdle")]
    calls += [("Acquire", {"bytes": 1, "requeues": mine["grant_id"]})]
    calls += [(name, mine | {"bytes": 1}) for name in ("Resize", "ReportLimit")]
    calls += [("SetPods", mine | {"pods": ["0" * 32]}), ("Detach", {}), ("Attach", {})]
    calls += [(name, {"device": "0"}) for name in ("Drain", "Resume")]
    calls += [("Acquire", {"bytes": 1} | more) for more in ({"pid": os.getpid()}, {"priority": 1})]
    assert [code for code, _ in call_as(h100, BOB, *calls)] == ["PERMISSION_DENIED"] * 14


def test_request_ids_belong_to_their_user(shared):
    host = shared.start()
    ids = [lease(host, uid, "1GiB", "--request-id", "job")["grant"]["id"] for uid in (ALICE, BOB)]
    assert not host.api.Release(request_id="job").released
    assert host.grant_ids() == ids


def test_only_an_admin_may_maintain_a_device(shared):
    host = shared.start()
    for words in MAINTENANCE:
        assert "an admin" in denial(host, as_user(BOB), *words)
    device = host.device()
    assert (device["health"], device["device_health_generation"]) == ("HEALTHY", 1)


def test_only_an_admin_may_bind_the_process_of_another_user(shared):
    host = shared.start()
    hers = host.idler(**as_user(ALICE))
    message = denial(host, as_user(BOB), "acquire", "--mem", "1GiB", "--pid", hers.pid)
    assert names(message, "admin", "process", ALICE)
    assert host.grant("1GiB", holder=hers, **as_user(ALICE))["pid"] == hers.pid
    assert host.grant("1GiB", holder=hers)["pid"] == hers.pid


@pytest.mark.parametrize(("config", "ceiling"), [("", 0), ("[access]\npriority_ceiling = 5", 5)])
def test_only_an_admin_may_pass_the_priority_ceiling(shared, config, ceiling):
    host = shared.start(config=config)
    assert lease(host, BOB, "1GiB", "--priority", ceiling)["grant"]["priority"] == ceiling
    error = lease(host, BOB, "1GiB", "--priority", ceiling + 1, status=1)["error"]
    assert names(error["message"], "admin", f"above {ceiling}")
    assert host.grant("1GiB", "--priority", 99)["priority"] == 99


@pytest.mark.parametrize(
    "admin",
    [as_user(0), as_user(CAROL), as_user(BOB, [ADMINS]), as_user(BOB) | {"group": ADMINS}],
    ids=["root", "the daemon's user", "supplementary group", "primary group"],
)
def test_an_admin_of_an_unprivileged_daemon_may_do_everything(shared, admin):
    os.chown(shared.folder, CAROL, CAROL)
    host = shared.start(config=f'[access]\nadmin_group = "{ADMINS}"', **as_user(CAROL))
    grant = host.grant("1GiB", holder=host.idler(**as_user(ALICE)), **as_user(ALICE))
    assert "an admin" in denial(host, as_user(BOB, [ADMINS + 1]), "drain", 0)

    host.cli("release", grant["id"], **admin)
    host.cli("drain", 0, **admin)
    assert (host.grants(), host.device()["health"]) == ([], "DRAINING")


def test_an_unprivileged_daemon_sees_the_holders_of_other_users_use_memory_and_exit(shared):
    os.chown(shared.folder, CAROL, CAROL)
    host = shared.start(**as_user(CAROL))
    holder = host.gpu_process("4GiB", **as_user(ALICE))
    host.grant("5GiB", holder=holder, **as_user(ALICE))
    host.await_device(used_bytes=4 * GiB, foreign_bytes=0)
    holder.die()
    eventually(lambda: not host.grants())


def test_root_in_a_container_is_no_admin(shared):
    host = shared.start()
    inside = (*own_pids("--mount-proc"), "gpuadmit")
    on_host = host.grant("1GiB")["id"]
    for words in MAINTENANCE:
        assert "PID namespace" in host.run(*inside, *words, status=1).stderr
    assert names(host.run(*inside, "release", on_host, status=1).stderr, "root", "host")

    own = host.run(*inside, "acquire", "--mem", "1GiB", "--ttl", "1h").stdout.strip()
    host.run(*inside, "release", own)
    assert host.grant_ids() == [on_host]


def test_root_in_a_container_cannot_use_up_the_connections_of_the_admin(shared):
    host = shared.start(config="[limits]\nconnections_per_user = 1")
    inside = (*own_pids("--mount-proc"), "gpuadmit")
    host.spawn(*inside, "events", "--follow").line()
    assert "limit of 1 connections" in host.run(*inside, "status", status=1).stderr
    host.cli("drain", 0)


def test_a_quota_counts_all_grants_of_one_user_on_all_gpus(shared):
    config = f'[access]\ndefault_quota = "10GiB"\nquotas = {{ {ALICE} = "30GiB" }}'
    host = shared.start("8xh100", config)
    first = lease(host, ALICE, "10GiB", "--gpus", 2)["grant"]
    assert lease(host, ALICE, "11GiB", status=3)["refusal"]["reason"] == "QUOTA"
    assert lease(host, ALICE, "1GiB..70GiB")["grant"]["bytes"] == 10 * GiB
    grown = host.json("resize", first["id"], "11GiB", status=3, **as_user(ALICE))
    assert grown["refusal"]["reason"] == "QUOTA"

    assert lease(host, BOB, "11GiB", status=4)["refusal"]["reason"] == "QUOTA"
    assert lease(host, BOB, "10GiB")["grant"]["bytes"] == 10 * GiB

    host.restart()
    assert lease(host, ALICE, "1GiB", status=3)["refusal"]["reason"] == "QUOTA"
    host.cli("release", first["id"], **as_user(ALICE))
    assert lease(host, ALICE, "20GiB")["grant"]["bytes"] == 20 * GiB


def test_no_call_gets_the_identity_of_another_connection(shared):
    # With so few descriptors, each number is used several times over.
    host = shared.start("8xh100", prefix=("prlimit", "--nofile=256"))
    script = "for i in $(seq 40); do gpuadmit acquire --mem 1MiB --ttl 1h --label $(id -u); done"
    users = [host.spawn("sh", "-ec", script, **as_user(uid)) for uid in (ALICE, BOB, CAROL)]

    def churn():
        for _ in range(4):
            with socket.socket(socket.AF_UNIX) as root:
                root.connect(str(host.socket))
                # The daemon's greeting paces this, or the backlog could grow without end.
                root.recv(1)
        return all(user.poll() is not None for user in users)

    eventually(churn, timeout=90)
    assert [user.finish().returncode for user in users] == [0, 0, 0]
    grants = host.grants()
    assert len(grants) == 120
    assert all(grant["uid"] == int(grant["label"]) for grant in grants)
