"""Who may have what: a device's users, ceilings, use without a grant, placement and fair share."""

import json

import pytest

from harness import GiB, eventually, gpu, machine
from harness.commands import names, run
from harness.users import ALICE, BOB, CAROL, as_user

VISION = 62001
TWO = machine(gpu(), gpu())


def ask(host, uid, mem, *words, groups=(), status=0):
    user = as_user(uid, groups)
    words = ("--mem", mem, "--pid", host.idler(**user).pid, *words)
    return host.cli("acquire", "--json", *words, status=status, **user)


def ordinal(done):
    return json.loads(done.stdout)["grant"]["devices"][0]["device_ordinal"]


def keep_first_for(host, *users):
    uuid = host.device()["uuid"]
    host.configure(config=f'[[device]]\nmatch = "{uuid}"\nusers = {json.dumps(users)}')
    return host.json("reload")


def test_a_device_is_granted_only_to_its_users_and_groups(shared):
    assert keep_first_for(shared.start(TWO), str(ALICE), f"@{VISION}")["awaiting_restart"] == []
    assert ordinal(ask(shared, BOB, "1GiB")) == 1
    assert ordinal(ask(shared, ALICE, "1GiB", "--device", 0)) == 0
    assert ordinal(ask(shared, CAROL, "1GiB", "--device", 0, groups=[VISION])) == 0
    for words in (["--device", 0], ["--gpus", 2]):
        refusal = json.loads(ask(shared.restart(), BOB, "1GiB", *words, status=4).stdout)["refusal"]
        assert names(refusal["message"], "GPU 0", f"{ALICE}, @{VISION}")
    assert f"only for {ALICE}, @{VISION}" in shared.cli("status").stdout
    devices = shared.json("status", **as_user(BOB))["devices"]
    assert [device["open_to_caller"] for device in devices] == [False, True]


def test_a_user_who_loses_a_device_keeps_the_grant_and_leaves_the_queue(shared):
    held = json.loads(ask(shared.start("h100"), BOB, "60GiB").stdout)["grant"]
    job = run(shared, "--", "true", mem="60GiB", **as_user(BOB))
    eventually(shared.waiters)
    keep_first_for(shared, str(ALICE))
    assert f"only for {ALICE}" in job.finish().stderr
    shared.cli("resize", held["id"], "61GiB", status=4, **as_user(BOB))
    assert shared.json("resize", held["id"], "1GiB", **as_user(BOB))["grant"]["bytes"] == GiB


def test_a_waiter_keeps_its_groups_through_a_restart(shared):
    keep_first_for(shared.start("h100"), f"@{VISION}")
    held = json.loads(ask(shared, BOB, "60GiB", groups=[VISION]).stdout)["grant"]
    job = run(shared, "--", "true", mem="60GiB", **as_user(CAROL, [VISION]))
    eventually(shared.waiters)
    shared.restart().cli("release", held["id"])
    assert job.finish().returncode == 0


def test_a_user_that_does_not_exist_is_a_warning_and_opens_nothing(h100):
    (warning,) = keep_first_for(h100, "no-such-user")["warnings"]
    assert '"no-such-user"' in warning
    assert h100.refusal("1GiB", status=4)["reason"] == "NEVER_FITS"


def test_priority_ceilings_go_by_user_and_group(shared):
    shared.start("h100", f'[access]\npriority_ceilings = {{ {ALICE} = 5, "@{VISION}" = 2 }}')
    for uid, groups, ceiling in ((ALICE, [], 5), (BOB, [VISION], 2), (BOB, [], 0)):
        ask(shared, uid, "1GiB", "--priority", ceiling, groups=groups)
        done = ask(shared, uid, "1GiB", "--priority", ceiling + 1, groups=groups, status=1)
        assert f"above {ceiling}" in done.stderr


@pytest.mark.parametrize("counts", [True, False])
def test_count_foreign_charges_a_user_for_use_without_a_grant(shared, counts):
    shared.start("h100", f'[access]\ndefault_quota = "20GiB"\ncount_foreign = {json.dumps(counts)}')
    stranger = shared.gpu_process("15GiB", **as_user(ALICE))
    ask(shared, BOB, "20GiB")
    done = ask(shared, ALICE, "10GiB", "--dry-run", status=3 if counts else 0)
    if counts:
        refusal = json.loads(done.stdout)["refusal"]
        assert (refusal["reason"], "15.0 GiB" in refusal["message"]) == ("QUOTA", True)
    assert shared.grant("20GiB", holder=stranger, **as_user(ALICE))["bytes"] == 20 * GiB


def test_a_waiter_over_its_quota_is_told_so_and_a_lost_gpu_charges_nobody(shared):
    shared.start(TWO, '[access]\ndefault_quota = "20GiB"\ncount_foreign = true')
    shared.gpu_process("15GiB", **as_user(ALICE))
    job = run(shared, "--device", 1, "--", "true", mem="10GiB", **as_user(ALICE))
    said = job.line(job.stderr)
    assert "for 10.0 GiB on GPU 1" in said
    assert names(said, "quota", "20.0 GiB", " 0 B", "15.0 GiB")
    shared.sim("lose", 0)
    assert job.finish().returncode == 0
    assert shared.json("status")["users"] == []
    earlier = shared.json("usage")
    assert shared.json("usage") == earlier, "the sums still grow"


def test_placement_is_the_default_that_a_request_can_override(host):
    host.start(TWO, '[queue]\nplacement = "pack"')
    places = [
        host.grant("1GiB", *words)["devices"][0]["device_ordinal"]
        for words in ([], [], ["--spread"])
    ]
    assert places == [0, 0, 1]


def test_who_was_granted_least_lately_goes_first_also_after_a_restart(shared):
    shared.start("h100")
    shared.cli("run", "--mem", "70GiB", "--", "true", **as_user(ALICE))
    shared.cli("run", "--mem", "10GiB", "--", "true", **as_user(BOB))
    shared.grant("70GiB")
    shared.stop()
    shared.start()
    for count, uid in enumerate((ALICE, BOB, CAROL), 1):
        run(shared, "--", "true", mem="70GiB", **as_user(uid))
        eventually(lambda count=count: len(shared.waiters()) == count)

    def order():
        return [waiter["uid"] for waiter in shared.waiters()]

    assert order() == [ALICE, BOB, CAROL]
    shared.configure(config="[queue]\nfair_share = true").cli("reload")
    assert order() == [CAROL, BOB, ALICE]
    lately = {
        user["user"]: user["granted_lately_gib_hours"] for user in shared.json("status")["users"]
    }
    assert lately[str(ALICE)] > lately[str(BOB)] > lately[str(CAROL)] == 0
    paged, token = [], ""
    while token is not None:
        page = shared.api.ListGrants(page_size=1, page_token=token)
        paged += [waiter.uid for waiter in page.waiters]
        token = page.next_page_token or None
    assert paged == order()
    shared.configure(config="").cli("reload")
    assert order() == [ALICE, BOB, CAROL]
