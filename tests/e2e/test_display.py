"""What the CLI shows people."""

import json
import re

import pytest

from harness import eventually
from harness.commands import Terminal

HOSTILE = "a\x1b[2Jb\nc\u202ed\x9b"


def on_terminal(host, no_color):
    with Terminal(host, "env", "TERM=xterm", f"NO_COLOR={no_color}", "gpuadmit", "status") as shown:
        return shown.expect("available")


def test_status_draws_each_part_of_a_gpu_to_scale(h100):
    h100.grant("40GiB", "--label", "server", holder=h100.gpu_process("20GiB"))
    stranger = h100.gpu_process("10GiB")
    h100.waiter("50GiB", "--label", "next")
    shown = h100.cli("status").stdout
    bar = shown[shown.index("[") + 1 : shown.index("]")]
    assert [bar.count(mark) for mark in "#=x:-."] == [12, 12, 7, 2, 6, 9]
    assert all(text in shown for text in ("SIMULATED", "server", f"pid {stranger.pid}", "next"))


@pytest.mark.parametrize("command", ["status", "grants", "doctor"])
def test_what_is_shown_fits_eighty_columns(host, command):
    host.start("workstation", '[[device]]\nmatch = "GPU-ffff"')
    host.grant("70GiB", "--label", "w" * 250)
    host.waiter("70GiB", "--label", "é" * 120)
    host.sim("xid", 1, 119)
    host.await_device(1, health="FAULTED")
    assert max(map(len, host.cli(command, status=None).stdout.splitlines())) <= 80


def test_an_ordinary_grant_or_waiter_takes_one_line(h100):
    h100.grant("40GiB", "--label", "vllm serve Qwen/Qwen3-8B", holder=h100.gpu_process("20GiB"))
    h100.grant("512MiB", "--label", "train.py", "--preemptible")
    h100.waiter("70GiB", "--label", "finetune.py large")
    _, server, job, _, _, waiter = h100.cli("grants").stdout.splitlines()
    assert server.split()[2:5] == ["40.0G", "20.0G", "20.0G"]
    assert server.endswith("  vllm serve Qwen/Qwen3-8B")
    assert job.split()[2] == "512.0M"
    assert job.endswith("  train.py [preemptible]")
    assert waiter.endswith("  finetune.py large")


def test_grants_shows_the_pid_where_there_is_room(h100):
    grant = h100.grant("1GiB", "--label", "job")
    assert h100.cli("grants").stdout.split()[-2:] == [str(grant["pid"]), "job"]


def test_a_wide_character_takes_two_columns(h100):
    h100.grant("1GiB", "--label", "模" * 80)
    widths = [len(line) + line.count("模") for line in h100.cli("status").stdout.splitlines()]
    assert max(widths) in (79, 80)
    assert h100.cli("grants").stdout.count("模") == 80


@pytest.mark.parametrize("rows", [24, 6])
def test_status_watch_fits_the_terminal(host, rows):
    host.start("8xh100")
    for device in range(8):
        host.grant("40GiB", "--device", device, "--gate")
    host.waiter("70GiB", "--label", "next")
    with Terminal(host, "sh", "-c", f"stty rows {rows} cols 80; gpuadmit status --watch") as shown:
        shown.expect("\x1b[H")
        screen = re.sub(r"\x1b\[[?\d;]*\w", "", shown.expect("\x1b[H")).split("\r\n")
    assert len(screen) <= rows
    assert max(map(len, screen)) <= 80
    gpus = [line.split()[1] for line in screen if line.startswith("GPU ")]
    assert gpus == list("01234567")[: rows - 2]
    assert rows < 24 or all(text in "".join(screen) for text in ("starting", "next", "more; see"))


@pytest.mark.parametrize(
    ("line", "status", "wrong", "nearest"),
    [
        ("run --gpu 2 --mem 8G -- x", 125, "--gpu", "--gpus"),
        ("run --mem 8G --lable=a x", 125, "--lable", "--label"),
        ("acquire --memory 8G", 2, "--memory", "--mem"),
        ("status --wach", 2, "--wach", "--watch"),
        ("--jsno status", 2, "--jsno", "--json"),
        ("--json stauts", 2, "stauts", "status"),
    ],
)
def test_a_misspelt_word_is_named_with_the_nearest_one(host, line, status, wrong, nearest):
    said = host.cli(*line.split(), status=status).stderr
    assert re.findall(r'"(.*?)"', said) == [wrong, nearest]


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("release x", '"x"'),
        ("busy x", '"x"'),
        ("drain 7", '"7"'),
        ("acquire --mem 1G --device 7", "--device:"),
        ("acquire --mem 1G --processes 99999", "--processes:"),
        ("acquire --mem 1G --request-id " + "x" * 999, "--request-id:"),
        ("run --mem 1G --label " + "x" * 999 + " true", "--label:"),
    ],
    ids=lambda text: text[:32],
)
def test_an_error_names_what_was_typed_and_no_field_of_the_api(h100, line, start):
    assert h100.cli(*line.split(), status=None).stderr.split()[:2] == ["gpuadmit:", start]


def test_colour_is_only_for_a_terminal_that_wants_it(h100):
    assert "\x1b[" in on_terminal(h100, no_color="")
    assert "\x1b" not in on_terminal(h100, no_color="1")
    assert "\x1b" not in h100.cli("status").stdout


def test_a_label_stays_text_everywhere(host):
    host.start("h100", 'log_level = "debug"')
    host.grant("70GiB", "--label", HOSTILE)
    outputs = [host.cli(command).stdout for command in ("status", "grants", "events")]
    outputs += [host.cli("acquire", "--mem", "70GiB", status=3).stderr]
    eventually(lambda: "[2J" in host.log())
    for output in [*outputs, host.log()]:
        assert "[2J" in output
        assert not any(raw in output for raw in ("\x1b", "\u202e", "\x9b", "b\nc"))
    assert host.grants()[0]["label"] == HOSTILE


def test_a_process_name_that_is_not_utf8_breaks_nothing(h100):
    holder = h100.spawn("bash")
    holder.ask(r"printf 'x\377\033) (y' >/proc/$$/comm; echo")
    assert h100.grant("1GiB", holder=holder)["process_name"].endswith(") (y")
    assert "\x1b" not in h100.cli("status").stdout


def test_status_watch_shows_changes(h100):
    watch = h100.spawn("gpuadmit", "status", "--watch", "--json")
    assert json.loads(watch.line())["grant_count"] == 0
    h100.grant("1GiB")
    eventually(lambda: json.loads(watch.line())["grant_count"] == 1)


def test_events_follow_goes_on_through_a_restart(h100):
    follow = h100.spawn("gpuadmit", "events", "--follow")
    assert "STARTED" in follow.line()
    h100.restart()
    assert "generation 2" in follow.line()
    h100.grant("1GiB", "--label", "later")
    assert "later" in follow.line()


def test_events_can_be_narrowed(host):
    host.start("workstation")
    for device in (0, 1, 1):
        host.grant("1GiB", "--device", device)
    events = host.json("events", "--device", 0, "--last", 1, "--since", "1h")["events"]
    assert [event["subject"]["grant_id"] for event in events] == ["1-1"]


@pytest.mark.parametrize(("command", "column"), [("grants", "USER"), ("records", "UUID")])
def test_tables_are_aligned(host, command, column):
    host.start("workstation")
    host.grant("70GiB")
    host.grant("1MiB")
    header, *rows = host.cli(command).stdout.splitlines()
    start = header.index(column)
    assert len(rows) >= 2
    assert all(row[start - 1] == " " != row[start] for row in rows)
