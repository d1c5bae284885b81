"""Granting and refusing on healthy devices that nobody has allocated on."""

import json

import pytest

from harness import H100_GRANTABLE, H100_UUID, GiB, MiB, eventually, gpu, machine


def ordinals(grant):
    return [device["device_ordinal"] for device in grant["devices"]]


def test_a_race_of_64_processes_gets_only_what_fits(h100):
    script = "read -r; gpuadmit acquire --mem 10GiB >/dev/null 2>&1; echo $?; read -r"
    racers = [h100.spawn("bash", "-c", script) for _ in range(64)]
    for racer in racers:
        racer.tell("go")
    assert sorted(racer.line() for racer in racers) == ["0"] * 7 + ["3"] * 57
    assert h100.device()["granted_bytes"] == 70 * GiB


def test_a_lone_holder_gets_exactly_what_is_grantable(h100):
    refusal = h100.refusal(H100_GRANTABLE + 1, "--wait", "1h", status=4)
    assert (refusal["reason"], refusal["waiting_can_help"]) == ("NEVER_FITS", False)
    grant = h100.grant(H100_GRANTABLE)
    assert grant["bytes"] == H100_GRANTABLE
    (device,) = grant["devices"]
    assert (device["uuid"], device["lane"], device["device_health_generation"]) == (H100_UUID, 0, 1)
    assert h100.device()["available_bytes"] == 0


def test_a_refusal_shows_the_second_holders_context(host):
    host.start(machine(gpu("t4")))
    first = host.grant("6700MiB", "--label", "first")
    refusal = host.refusal("6700MiB")
    assert (refusal["reason"], refusal["waiting_can_help"]) == ("INSUFFICIENT_MEMORY", True)
    (device,) = refusal["devices"]
    assert device["own_context_bytes"] == 640 * MiB
    assert device["available_bytes"] == 14205063792 - 6700 * MiB - 640 * MiB
    assert [use["grant_id"] for use in device["uses"]] == [first["id"]]
    shown = host.cli("acquire", "--mem", "6700MiB", status=3).stderr
    assert all(text in shown for text in ("first", "640", "CUDA context", "--wait"))


def test_one_holder_pays_for_one_context_however_many_grants(h100):
    h100.api.Acquire(bytes=40 * GiB)
    assert h100.api.Acquire(bytes=H100_GRANTABLE - 40 * GiB).HasField("grant")


def test_each_declared_process_is_charged_a_context(h100):
    h100.refusal(H100_GRANTABLE - 2 * GiB + 1, "--processes", 3, status=4)
    h100.grant(H100_GRANTABLE - 2 * GiB, "--processes", 3)


def test_every_gpu_of_a_killed_holder_comes_back(host):
    host.start("8xh100")
    holder = host.idler()
    assert ordinals(host.grant(H100_GRANTABLE, "--gpus", 8, holder=holder)) == list(range(8))
    host.refusal("1GiB")
    holder.die()
    assert ordinals(host.grant(H100_GRANTABLE, "--gpus", 8)) == list(range(8))


def test_several_gpus_are_granted_all_or_none(host):
    host.start("8xh100")
    host.grant("70GiB", "--gpus", 6)
    host.refusal("70GiB", "--gpus", 3)
    assert [device["granted_bytes"] for device in host.devices()[6:]] == [0, 0]
    assert host.refusal("1GiB", "--gpus", 9, status=4)["reason"] == "NEVER_FITS"


def test_placement_takes_the_emptiest_gpu_or_packs(host):
    host.start("8xh100")
    assert ordinals(host.grant("30GiB", "--device", 3)) == [3]
    assert ordinals(host.grant("10GiB")) == [0]
    assert ordinals(host.grant("10GiB")) == [1]
    assert ordinals(host.grant("10GiB", "--pack")) == [3]


def test_a_least_capability_narrows_the_choice(host):
    host.start("workstation")
    assert ordinals(host.grant("1GiB", "--min-capability", "8.6")) == [1]
    host.refusal("1GiB", "--min-capability", "9.0", status=4)


def test_a_range_gets_the_most_that_fits(h100):
    assert h100.grant("10GiB..50GiB")["bytes"] == 50 * GiB
    assert h100.grant("10GiB..50GiB")["bytes"] == H100_GRANTABLE - 51 * GiB


def test_a_grant_takes_the_lowest_free_lane(host):
    host.start("h100", "[defaults]\nmax_active_attempts = 3")
    grants = [host.grant("1GiB") for _ in range(3)]
    assert [grant["devices"][0]["lane"] for grant in grants] == [0, 1, 2]
    assert host.refusal("1GiB")["reason"] == "NO_FREE_ATTEMPT"
    assert host.device()["available_bytes"] == 0
    host.cli("release", grants[1]["id"])
    assert host.grant("1GiB")["devices"][0]["lane"] == 1


def test_grants_share_the_stream_pool(host):
    host.start("h100", "[defaults]\nstream_pool_size = 4")
    host.grant("1GiB", "--streams", 3)
    assert host.refusal("1GiB", "--streams", 2)["reason"] == "NO_FREE_STREAMS"
    host.grant("1GiB")


def test_a_grant_shrinks_always_and_grows_if_that_fits(h100):
    grant = h100.grant("60GiB")
    assert h100.json("resize", grant["id"], "20GiB")["grant"]["bytes"] == 20 * GiB
    h100.grant("50GiB")
    refusal = h100.json("resize", grant["id"], "30GiB", status=3)["refusal"]
    assert refusal["reason"] == "INSUFFICIENT_MEMORY"
    assert h100.json("resize", grant["id"], "25GiB")["grant"]["bytes"] == 25 * GiB


def test_released_bytes_are_granted_again_without_waiting_for_the_interval(host):
    host.start("h100", interval="10m")
    for _ in range(20):
        grant = host.api.Acquire(bytes=H100_GRANTABLE).grant
        assert host.api.Release(grant_id=grant.id).released
    assert not host.api.Release(grant_id=grant.id).released


def test_a_dry_run_takes_nothing(h100):
    assert h100.grant("70GiB", "--dry-run")["id"] == ""
    assert h100.grants() == []


@pytest.mark.parametrize(
    "line", ["ID=$(gpuadmit acquire --mem 1GiB)", "ID=$( (gpuadmit acquire --mem 1GiB | cat) )"]
)
def test_acquire_binds_to_the_calling_shell(h100, line):
    shell = h100.spawn("bash")
    grant_id = shell.ask(f"{line}; echo $ID")
    assert str(shell.pid) in shell.line(shell.stderr)
    assert [(grant["id"], grant["pid"]) for grant in h100.grants()] == [(grant_id, shell.pid)]
    shell.die()
    eventually(lambda: h100.grants() == [])


def test_a_dropped_connection_ends_nothing(h100):
    grant = h100.api.Acquire(bytes=GiB).grant
    h100.api.close()
    assert h100.grant_ids() == [grant.id]


def test_a_lease_ends_its_grant_when_it_runs_out(h100):
    grant = h100.json("acquire", "--mem", "1GiB", "--ttl", "1h")["grant"]
    assert grant["pid"] is None
    assert h100.json("renew", grant["id"], "--ttl", "50ms")["grant"]["ttl_ms"] == 50
    *_, last = h100.api.WatchGrant(grant_id=grant["id"])
    assert last.grant.ending.reason == last.grant.ending.LEASE_EXPIRED
    assert h100.ending_of(grant)["reason"] == "LEASE_EXPIRED"


def test_a_living_process_keeps_its_grant_however_long_it_is_silent(h100):
    plain = h100.grant("20GiB")
    leased = h100.grant("40GiB", "--ttl", "50ms")
    eventually(lambda: h100.grants()[1]["overdue"])
    assert [event["subject"]["grant_id"] for event in h100.events("OVERDUE")] == [leased["id"]]
    assert h100.grant_ids() == [plain["id"], leased["id"]]
    h100.refusal("20GiB")
    assert not h100.json("renew", leased["id"], "--ttl", "1h")["grant"]["overdue"]


def test_a_request_id_never_grants_twice(h100):
    holder = h100.idler()
    grant = h100.grant("10GiB", "--request-id", "job", holder=holder)
    assert h100.grant("10GiB", "--request-id", "job", holder=holder)["id"] == grant["id"]
    other = h100.cli("acquire", "--mem", "11GiB", "--request-id", "job", status=2)
    assert "--request-id" in other.stderr
    h100.cli("release", grant["id"])
    ended = h100.refusal("10GiB", "--request-id", "job", holder=holder, status=1)
    assert ended["reason"] == "GRANT_ENDED"
    assert h100.grants() == []


def test_a_refusal_is_not_remembered(h100):
    blocker, holder = h100.grant("70GiB"), h100.idler()
    h100.refusal("10GiB", "--request-id", "job", holder=holder)
    h100.cli("release", blocker["id"])
    h100.grant("10GiB", "--request-id", "job", holder=holder)


def test_lists_come_in_pages(h100):
    ids = [h100.api.Acquire(bytes=GiB).grant.id for _ in range(5)]
    pages, token = [], ""
    while token or not pages:
        page = h100.api.ListGrants(page_size=2, page_token=token)
        pages.append([grant.id for grant in page.grants])
        token = page.next_page_token
    assert pages == [ids[:2], ids[2:4], ids[4:]]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("20GiB", 20 * GiB),
        ("20 gi", 20 * GiB),
        ("20G", 20 * GiB),
        ("20GB", 20 * 10**9),
        ("1.5GiB", 1536 * MiB),
        ("1048576B", MiB),
    ],
)
def test_sizes_are_read_as_people_write_them(h100, size, expected):
    answer = h100.cli("acquire", "--mem", size, "--dry-run", "--json")
    assert json.loads(answer.stdout)["grant"]["bytes"] == expected


def test_a_grant_whose_id_cannot_be_printed_is_released(h100):
    done = h100.run("sh", "-c", "gpuadmit acquire --mem 1GiB --ttl 1h >/dev/full", status=1)
    assert "released" in done.stderr
    assert h100.grants() == []
