"""`gpuadmit usage`, and what the status shows by user."""

import csv
import io
import re
import time

import pytest

from harness import H100_UUID, GiB, eventually
from harness.commands import names, run
from harness.slow_host import holding, shift_clock, slow_environment
from harness.users import ALICE, BOB, as_user

DAY = 86_400


def usage(host, *words, by="label", **options):
    return {row[by]: row for row in host.json("usage", "--by", by, *words, **options)["usage"]}


def seconds(row, key="granted_gib_hours", gib=1):
    return row[key] * 3600 / gib


class Held:
    """A grant of 40 GiB, of which 10 are used, and bounds on how long it has lasted."""

    def __init__(self, host):
        self.host = host
        self.process = host.gpu_process("10GiB")
        self.asked = time.monotonic()
        self.id = host.grant("40GiB", "--label", "job", holder=self.process)["id"]
        self.granted = time.monotonic()

    def assert_counted(self):
        least = time.monotonic() - self.granted
        row = usage(self.host)["job"]
        most = time.monotonic() - self.asked
        assert least - 0.01 <= seconds(row, gib=40) <= most + 0.01
        assert least - 0.01 <= seconds(row, "used_gib_hours", 10) <= most + 0.01


def test_granted_used_ungranted_and_waited_are_counted_as_they_go(h100):
    assert h100.cli("usage").stdout == "no usage\n"
    began = time.monotonic()
    held = Held(h100)
    h100.gpu_process("5GiB")
    h100.refusal("70GiB", "--label", "large", "--wait", "2s")
    held.assert_counted()
    rows = usage(h100)
    assert 1.9 < seconds(rows["large"], "waited_hours") < time.monotonic() - began
    assert seconds(rows["gpuadmit-sim"], "ungranted_gib_hours", 5) > 1.5
    assert (rows["large"]["granted_gib_hours"], rows["job"]["ungranted_gib_hours"]) == (0, 0)
    assert set(usage(h100, by="device")) == {H100_UUID, ""}
    lines = h100.cli("usage", "--by", "label").stdout.splitlines()
    assert lines[2].startswith("job ")
    assert re.search(r" 25% .*  ####={12}$", lines[2])


def test_a_resize_counts_from_its_moment_and_an_ended_grant_counts_no_more(h100):
    grant = h100.grant("64GiB", "--label", "job")
    h100.cli("resize", grant["id"], "1MiB")
    before = usage(h100)["job"]
    eventually(lambda: usage(h100)["job"] != before)
    h100.cli("release", grant["id"])
    after = usage(h100)["job"]
    assert seconds(after) - seconds(before) < 30 / 1024
    assert usage(h100.restart())["job"] == after


@pytest.mark.parametrize("end", ["stop", "crash"])
def test_a_grant_counts_once_through_restarts_and_the_time_between(h100, end):
    held = Held(h100)
    for is_stored in (False, True, False):
        if is_stored:
            held.assert_counted()
        getattr(h100, end)()
        time.sleep(0.5)
        h100.start()
    held.assert_counted()


def test_a_change_of_the_clock_neither_adds_nor_loses_any(host):
    host.start("h100", env=slow_environment(host))
    held = Held(host)
    for shift in (500 * DAY, -30 * DAY, 0):
        shift_clock(host, shift)
        held.assert_counted()
    host.crash()
    shift_clock(host, -DAY)
    host.start(env=slow_environment(host))
    held.assert_counted()


def test_since_leaves_out_the_hours_before_it(host):
    shift_clock(host, -3 * DAY)
    host.start("h100", env=slow_environment(host))
    host.cli("run", "--mem", "1GiB", "--label", "old", "--", "true")
    shift_clock(host, 0)
    host.cli("run", "--mem", "1GiB", "--label", "new", "--", "true")
    assert set(usage(host, "--since", "2d")) == {"new"}
    assert set(usage(host, "--since", "4d")) == {"old", "new"}


def test_it_outlives_the_events(host):
    host.start("h100", "[limits]\nevents = 1")
    host.cli("run", "--mem", "1GiB", "--label", "first", "--", "true")
    eventually(
        lambda: host.cli("run", "--mem", "1GiB", "--", "true") and "first" not in str(host.events())
    )
    assert "first" in usage(host)


def test_labels_stay_text_in_a_spreadsheet_and_on_a_terminal(h100):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =cmd|' /C calc'!A0"]
    plain = ['a,"b";=c', "größe", "\t=1", "x\n=y", "\x1b[2Jwiped"]
    for label in formulas + plain:
        h100.grant("1GiB", f"--label={label}")
    text = h100.cli("usage", "--by", "label", "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    escaped = ['a,"b";=c', "größe", r"\x09=1", r"x\x0a=y", r"\x1b[2Jwiped"]
    assert {row["label"] for row in rows} == {f"'{one}" for one in formulas} | set(escaped)
    assert all(float(row["granted_gib_hours"]) >= 0 for row in rows)
    assert set(usage(h100)) == set(formulas + plain)
    table = h100.cli("usage", "--by", "label").stdout
    assert all(line.isprintable() and len(line) <= 80 for line in table.split("\n"))
    assert table.count("\n") == len(rows) + 3


@pytest.mark.parametrize("words", [["--by", "gpu"], ["--since", "7"], ["--csv", "--json"]])
def test_a_wrong_option_is_named(h100, words):
    assert words[0] in h100.cli("usage", *words, status=2).stderr


def test_a_stalled_write_of_the_usage_holds_up_no_grant(host):
    host.start("h100", env=slow_environment(host))
    with holding(host, "usage") as is_held:
        held = Held(host)
        eventually(is_held)
        host.cli("run", "--mem", "1GiB", "--", "true")
    held.assert_counted()


def test_a_damaged_file_is_left_alone_stops_no_grant_and_is_begun_anew_once_moved(h100):
    held = Held(h100)
    h100.stop()
    path = h100.write("state/usage.db", b"junk" * 1000)
    h100.start().grant("1GiB")
    assert "usage.db is damaged" in h100.cli("usage", status=1).stderr
    assert names(h100.json("status")["warnings"][0], "usage.db", "Move")
    assert path.read_bytes() == b"junk" * 1000
    path.rename(h100.folder / "damaged")
    held.assert_counted()
    assert h100.json("status")["warnings"] == []


def test_use_is_shown_by_user_and_mine_shows_only_ones_own(shared):
    shared.start("h100", f'[access]\nquotas = {{ {ALICE} = "75GiB" }}')
    alice, bob = as_user(ALICE), as_user(BOB)
    own = shared.grant("20GiB", holder=shared.gpu_process("4GiB", **alice), **alice)
    shared.gpu_process("6GiB", **bob)
    run(shared, "--", "true", mem="70GiB", **bob)
    eventually(shared.waiters)
    users = [tuple(user.values()) for user in shared.json("status")["users"]]
    assert users == [
        (str(ALICE), 20 * GiB, 4 * GiB, 0, 1, 0, 75 * GiB, None),
        (str(BOB), 0, 0, 6 * GiB, 0, 1, None, None),
    ]
    assert f"{BOB}: 0 B granted, 0 B used, 6.0 GiB without a grant" in shared.cli("status").stdout
    assert eventually(lambda: usage(shared, by="user")[str(BOB)]["ungranted_gib_hours"]) > 0

    mine = shared.json("grants", "--mine", **alice)
    assert ([grant["id"] for grant in mine["grants"]], mine["waiters"]) == ([own["id"]], [])
    assert shared.json("grants", "--mine", **bob)["grants"] == []
    for command in ("status", "grants", "usage"):
        shown = shared.cli(command, "--mine", **bob).stdout
        assert (str(BOB) in shown, str(ALICE) in shown) == (True, False)
