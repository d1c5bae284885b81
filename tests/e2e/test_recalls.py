"""Recalls, growth that waits and lingering, through the command line and the API."""

import re
import time

import pytest

from harness import GiB, eventually
from harness.api import rpc_error
from harness.commands import granted, names


def grant_of(host, grant):
    return next(one for one in host.grants() if one["id"] == grant["id"])


def test_an_idle_holder_is_asked_to_shrink_and_the_waiter_gets_only_free_bytes(h100):
    model = h100.gpu_process("60GiB")
    grant = h100.grant("60GiB", "--label", "model", "--grace", "2m", holder=model)
    assert (grant["recall"], grant["idle"], grant["grace_ms"]) == (None, None, 120_000)
    idle = h100.json("idle", grant["id"], "--keep", "2GiB", "--worth", "1.5")["grant"]["idle"]
    assert idle == {"keep_bytes": 2 * GiB, "can_stop": False, "worth": 1.5}
    watch = h100.api.WatchGrant(grant_id=grant["id"])
    assert not next(watch).grant.HasField("recall")

    [named] = h100.refusal("40GiB")["would_recall"]
    assert (named["grant_id"], named["bytes"]) == (grant["id"], 58 * GiB)
    waiter = h100.waiter("40GiB", "--label", "urgent")
    recall = next(one.grant.recall for one in watch if one.grant.HasField("recall"))
    assert (recall.keep_bytes, recall.waiter.name, recall.preempts) == (2 * GiB, "urgent", False)
    assert abs(recall.deadline_unix_ms / 1000 - time.time() - 120) < 30
    assert h100.waiters()[0]["state"] == "RECALLING"
    for command in ("status", "grants"):
        assert re.search(r"(?s)shrink.* 2\.0 GiB.* 1m.*for urgent", h100.cli(command).stdout)

    assert h100.json("resize", grant["id"], "2GiB")["grant"]["recall"] is None
    assert h100.device()["overrun_bytes"] > 50 * GiB
    assert waiter.poll() is None
    assert model.ask("2GiB") == "ok"
    assert granted(waiter)["bytes"] == 40 * GiB
    [event] = h100.events("RECALLED")
    assert (event["subject"]["name"], event["waiter"]["name"]) == ("model", "urgent")


def test_a_busy_holder_declines_and_a_leaving_waiter_withdraws(h100):
    grant = h100.grant("60GiB")
    h100.cli("idle", grant["id"])
    waiter = h100.waiter("40GiB")
    assert grant_of(h100, grant)["recall"]["keep_bytes"] == 0
    assert h100.json("busy", grant["id"])["grant"]["recall"] is None
    h100.cli("idle", grant["id"])
    assert grant_of(h100, grant)["recall_count"] == 2
    waiter.terminate()
    eventually(lambda: grant_of(h100, grant)["recall"] is None)
    assert len(h100.events("RECALL_ENDED")) == 2


@pytest.mark.parametrize(("words", "priority"), [([], -1), (["--priority", "0"], 0)])
def test_preemptible_means_a_priority_below_the_default(h100, words, priority):
    grant = h100.grant("60GiB", "--preemptible", *words)
    assert (grant["preemptible"], grant["priority"]) == (True, priority)
    h100.waiter("40GiB")
    assert (grant_of(h100, grant)["recall"] is not None) == (priority < 0)


def test_a_late_holder_is_shown_and_another_is_asked(h100):
    older = h100.grant("35GiB", "--preemptible")
    deaf = h100.grant("35GiB", "--preemptible", "--grace", "0", "--label", "deaf")
    began = time.monotonic()
    waiter = h100.waiter("30GiB", "--label", "urgent")
    assert grant_of(h100, older)["recall"] is None
    eventually(lambda: grant_of(h100, older)["recall"])
    assert time.monotonic() - began >= 10

    h100.restart()
    status = h100.json("status")
    assert (status["recalled_count"], status["late_count"]) == (2, 1)
    assert status["recalled_grants"][0]["id"] == deaf["id"]
    assert names(h100.cli("status").stdout, "LATE", "for urgent")
    (finding,) = h100.findings("queue")
    assert names(finding, "late", "deaf", "urgent")
    assert [event["subject"]["name"] for event in h100.events("LATE")] == ["deaf"]
    h100.cli("release", older["id"])
    assert waiter.finish().returncode == 0
    assert h100.device()["granted_bytes"] == 65 * GiB


def test_growth_waits_recalls_and_keeps_its_recall_through_a_restart(h100):
    own, other = h100.grant("10GiB"), h100.grant("60GiB", "--preemptible")
    refusal = h100.json("resize", own["id"], "40GiB", status=3)["refusal"]
    assert [use["grant_id"] for use in refusal["would_recall"]] == [other["id"]]
    assert "recall" in refusal["message"]
    growth = h100.spawn("gpuadmit", "resize", "--json", own["id"], "40GiB", "--wait", "5m")
    before = eventually(lambda: grant_of(h100, other)["recall"])
    assert before["waiter"]["grant_id"] == own["id"]
    h100.restart()
    after = grant_of(h100, other)
    assert abs(after["recall"]["deadline_unix_ms"] - before["deadline_unix_ms"]) < 100
    assert after["recall_count"] == 1
    h100.cli("release", other["id"])
    assert granted(growth)["bytes"] == 40 * GiB


def test_the_later_of_two_growths_that_need_each_others_end_is_refused(h100):
    first, second = h100.grant("30GiB"), h100.grant("30GiB")
    growth = h100.spawn("gpuadmit", "resize", first["id"], "60GiB", "--wait", "forever")
    eventually(h100.waiters)
    answer = h100.json("resize", second["id"], "60GiB", "--wait", "forever", status=4)
    assert answer["refusal"]["reason"] == "WOULD_DEADLOCK"
    growth.die()
    eventually(lambda: not h100.waiters())
    assert [grant["bytes"] for grant in h100.grants()] == [30 * GiB] * 2


def test_a_lingering_grant_goes_to_its_successor_ahead_of_the_queue(h100):
    server = h100.gpu_process("60GiB")
    words = ("--label", "chat", "--linger", "5m")
    old = h100.grant("60GiB", *words, holder=server)
    waiter = h100.waiter("60GiB")
    server.die()
    eventually(lambda: grant_of(h100, old)["lingers_for_ms"])
    h100.restart()
    assert "lingers:" in h100.cli("grants").stdout
    assert re.search(rf"lingers:.*pid {server.pid}", h100.cli("status").stdout)
    assert "linger" in h100.cli("idle", old["id"], status=1).stderr
    assert h100.json("resize", old["id"], "70GiB", status=1)["refusal"]["reason"] == "GRANT_ENDED"

    new = h100.grant("60GiB", *words)
    assert h100.grant_ids() == [new["id"]] != [old["id"]]
    assert waiter.poll() is None
    h100.cli("release", new["id"])
    assert waiter.finish().returncode == 0


def test_lingering_ends(h100):
    server = h100.idler()
    h100.grant("60GiB", "--label", "chat", "--linger", "300ms", holder=server)
    waiter = h100.waiter("60GiB")
    server.die()
    assert waiter.finish().returncode == 0
    assert len(h100.events("LINGERING")) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--grace", "11m"], "--grace: 11m .* 10m"),
        (["--linger", "11m", "--label", "x"], "--linger: 11m .* 10m"),
        (["--linger", "1m"], "--linger: .*label"),
        (["--linger", "1m", "--label", "x", "--ttl", "1m"], "--linger: .*exit"),
    ],
)
def test_a_wrong_request_names_its_flag(h100, words, cause):
    assert re.search(cause, h100.cli("acquire", "--mem", "1GiB", *words, status=2).stderr)
    assert h100.grants() == []


def test_a_wrong_offer_names_its_flag_or_field_and_changes_nothing(h100):
    grant = h100.grant("10GiB")
    for words in (
        ["--keep", "11GiB"],
        ["--keep", "5"],
        ["--worth", "-1"],
        ["--worth", "nan"],
        ["--worth", "1,5"],
    ):
        assert f"{words[0]}: " in h100.cli("idle", grant["id"], *words, status=2).stderr
    for fields in ({"worth": float("inf")}, {"busy": True, "can_stop": True}):
        with rpc_error("INVALID_ARGUMENT", next(iter(fields))):
            h100.api.SetIdle(grant_id=grant["id"], **fields)
    assert grant_of(h100, grant)["idle"] is None


def test_max_grace_also_cuts_the_default(host):
    host.start(config='[access]\nmax_grace = "5s"\n')
    assert host.grant("1GiB", "--preemptible")["grace_ms"] == 5000
