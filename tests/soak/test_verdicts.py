"""Each of the soak's verdicts can fail, and each excuse holds only just as far as it should."""

import pytest

from harness import GiB, MiB
from soak.blame import Blame
from soak.evidence import Evidence
from soak.verdict import Verdict, happenings

SECONDS, MOST_REQUEST_IDS = 1000, 500


def at(time, what, **facts):
    return {"what": what, "time": time} | facts


def granted(time, grant="g", name="model-1", gpus=("A",), what="granted", size=GiB):
    return at(time, what, grant=grant, name=name, gpus=gpus, bytes=size)


STRANGER = at(130, "stranger left", gpu="A", bytes=4 * GiB, began=110, landed=111)
NO_MEMORY = at(120, "allocation failed", name="model-1", grant="g", gpu="A", began=120, status=2)
NO_MEMORY |= {"lacks": 4 * GiB}
FAULT = at(125, "fault", gpu="A", began=119, noticed=119.5)
KILL = at(95, "daemon killed", began=91)
CUT = at(120, "request failed", id="r", name="model-1", sent=118, status=200)
TAKEN = at(118, "request taken", id="r", grant="g", seconds=3)


def cause(of, failure, *notes):
    evidence = Evidence([granted(100), failure, *notes])
    return of(Blame(evidence), evidence[failure["what"]][0])


@pytest.mark.parametrize(
    ("failure", "notes", "expected"),
    [
        ({}, [STRANGER], "a stranger"),
        ({}, [], None),
        ({}, [FAULT], None),
        ({}, [STRANGER | {"gpu": "B"}], None),
        ({}, [STRANGER | {"bytes": 4 * GiB - 1}], None),
        ({}, [STRANGER | {"bytes": 2 * GiB}] * 2, "a stranger"),
        ({}, [STRANGER | {"time": 119}], None),
        ({}, [STRANGER | {"began": 121, "landed": 122}], None),
        ({}, [STRANGER | {"began": 98, "landed": 98.9}], None),
        ({}, [STRANGER | {"began": 98, "landed": 99.1}], "a stranger"),
        ({}, [STRANGER, granted(115, "other")], None),
        ({}, [STRANGER, granted(115, "other", gpus=["B"])], "a stranger"),
        ({}, [STRANGER, granted(115, what="resized", size=2 * GiB)], None),
        ({}, [STRANGER, granted(115, what="resized", size=MiB)], "a stranger"),
        ({"lacks": 0}, [STRANGER], None),
        ({"status": 999}, [STRANGER], None),
        ({"gpu": "B"}, [STRANGER | {"gpu": "B"}], None),
    ],
)
def test_only_strangers_that_came_after_the_last_grant_explain_an_allocation(
    failure, notes, expected
):
    assert cause(Blame.of_allocation, NO_MEMORY | failure, *notes) == expected


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ([FAULT], "a fault"),
        ([at(119, "recalled", grant="g")], None),
        ([at(119, "reset", gpu="A"), at(119, "daemon killed")], None),
        ([STRANGER, NO_MEMORY], None),
        ([FAULT | {"gpu": "B"}, granted(101, "other", gpus=["B"])], None),
        ([FAULT | {"began": 121, "noticed": 122}], None),
        ([FAULT | {"began": 110, "noticed": 111, "time": 117}], None),
        ([FAULT | {"began": 90, "noticed": 91}], None),
        ([FAULT, at(118.5, "ended", grant="g")], None),
    ],
)
def test_only_a_fault_of_its_engines_gpu_explains_a_cut_request(notes, expected):
    assert cause(Blame.of_request, CUT, TAKEN, *notes) == expected


@pytest.mark.parametrize(
    ("failure", "notes", "expected"),
    [
        ({}, [FAULT], "a fault"),
        ({"name": "model-2"}, [FAULT, STRANGER, NO_MEMORY], None),
        ({"status": 503}, [FAULT, STRANGER, NO_MEMORY], None),
        ({}, [STRANGER, NO_MEMORY], "a stranger"),
        ({}, [NO_MEMORY], None),
        ({"sent": 110, "time": 119}, [STRANGER, NO_MEMORY], None),
        ({"sent": 179, "time": 179}, [STRANGER, NO_MEMORY], "a stranger"),
        ({"sent": 181, "time": 181}, [STRANGER, NO_MEMORY], None),
        (
            {"sent": 150, "time": 150},
            [STRANGER, NO_MEMORY, at(140, "engine started", name="model-1")],
            None,
        ),
    ],
)
def test_a_request_that_reached_no_engine_needs_a_lost_start_of_its_model(failure, notes, expected):
    assert cause(Blame.of_request, CUT | {"status": 502} | failure, *notes) == expected


@pytest.mark.parametrize(
    ("job", "notes", "expected"),
    [
        ({"status": 3}, [STRANGER, NO_MEMORY], "a stranger"),
        ({"status": 3}, [NO_MEMORY], None),
        ({"status": -15}, [FAULT], "a fault"),
        ({"status": -15}, [FAULT | {"gpu": "B"}], None),
        ({"status": -15}, [FAULT, granted(126, "next", gpus=["B"])], None),
        ({"status": 125}, [FAULT], None),
        ({"status": 125, "name": "new"}, [FAULT], None),
        ({"status": 125, "name": "new"}, [KILL], "a start without a daemon"),
        ({"status": 125, "name": "new"}, [KILL | {"began": 93}], None),
        ({"status": 125, "name": "new"}, [KILL | {"began": 89}], None),
        ({"status": 125}, [KILL], None),
        ({"status": 75}, [at(119, "asked to stop", grant="g")], "the admin"),
        ({"status": 75}, [at(119, "recalled", grant="g")], None),
        ({"status": 75, "requeues": True}, [at(119, "asked to stop", grant="g")], None),
    ],
)
def test_a_job_may_fail_only_in_the_way_that_its_cause_explains(job, notes, expected):
    ended = at(130, "job ended", name="model-1", began=90, requeues=False) | job
    assert cause(Blame.of_job, ended, *notes) == expected


def good_soak():
    """One of everything, and levels that are flat."""
    plain = ["client hung up", "engine slept", "engine woke", "held to its grant", "requeued"]
    plain += ["reset", "daemon reloaded", "serve reloaded"]
    notes = [at(1, what) for what in plain]
    notes += [at(1, "engine started", name="model-1"), at(1, "pairs", count=MOST_REQUEST_IDS)]
    notes += [STRANGER, FAULT, TAKEN, granted(100)]
    notes += [at(1, "request answered", streamed=one) for one in (False, True)]
    notes += [at(1, "daemon killed", signal=one) for one in ("SIGKILL", "SIGTERM")]
    notes += [
        at(1, "job ended", name=one, status=0) for one in ("enforced", "preemptible", "urgent")
    ]
    recalls = [("model", "model"), ("model", "urgent"), ("preemptible", "urgent")]
    notes += [at(119, "recalled", grant="g", name=name, waiter=waiter) for name, waiter in recalls]
    for name in ("daemon", "probe", "serve"):
        notes.append(at(SECONDS, "at rest", name=name, before=["a"], after=["b"]))
        notes += [at(t, "process", name=name, pid=1, memory=MiB, open=9) for t in range(SECONDS)]
    state = {"pid": 1, "files": MiB, "longest_log": 8 * MiB, "oldest_event": 2}
    return notes + [at(time, "state", **state) for time in range(SECONDS)]


def problems(notes):
    return Verdict(Evidence(notes), SECONDS, MOST_REQUEST_IDS).problems


def changed(what, name, change):
    """A good soak with `change(time)` in those notes."""
    return [
        one | change(one["time"]) if (one["what"], one.get("name")) == (what, name) else one
        for one in good_soak()
    ]


def test_a_good_soak_passes_also_with_failures_that_have_a_cause():
    assert problems([*good_soak(), NO_MEMORY, CUT]) == []


def test_a_soak_fails_for_each_thing_that_never_happened():
    never = [details for what, details in problems([]) if what == "never happened"]
    assert never == list(happenings(Evidence(good_soak())))


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        (NO_MEMORY | {"lacks": 5 * GiB}, "failed allocations"),
        (CUT | {"time": 118.5}, "failed requests"),
        (at(1, "job ended", name="urgent", status=1), "failed jobs"),
        (at(1, "exceeded its grant"), "overruns past the limit"),
        (at(1, "broke down", name="client", why="stuck"), "broke down"),
    ],
)
def test_one_failure_without_a_cause_fails_the_soak(note, expected):
    assert [what for what, _ in problems([*good_soak(), note])] == [expected]


@pytest.mark.parametrize("name", ["daemon", "probe", "serve"])
@pytest.mark.parametrize(
    ("what", "change", "level"),
    [
        ("process", lambda time: {"memory": 5000 * time}, "memory"),
        ("process", lambda time: {"open": time // 25}, "descriptors"),
        ("at rest", lambda _: {"after": ["a", "b", "c"]}, "descriptors at rest"),
    ],
)
def test_a_leak_fails_the_soak(name, what, change, level):
    assert problems(changed(what, name, change)) == [("does not level off", f"{name}, {level}")]


@pytest.mark.parametrize(
    ("change", "level"),
    [
        (lambda time: {"files": 2500 * time}, "state, without its logs"),
        (lambda time: {"longest_log": 17 * MiB if time == 7 else 0}, "state, longest log"),
    ],
)
def test_state_that_grows_fails_the_soak(change, level):
    assert problems(changed("state", None, change)) == [("does not level off", level)]


def test_warming_up_is_no_leak():
    assert problems(changed("process", "daemon", lambda t: {"memory": MiB * min(t, 250)})) == []


@pytest.mark.parametrize(
    ("what", "name", "change"),
    [
        ("process", "daemon", lambda time: {"pid": time // 100, "memory": 5000 * (time % 100)}),
        ("process", "probe", lambda time: {"pid": time // 100}),
        ("process", "serve", lambda _: {"name": "nobody"}),
        ("state", None, lambda time: {"oldest_event": 1 if time < 300 else 2}),
        ("pairs", None, lambda _: {"count": MOST_REQUEST_IDS - 1}),
    ],
)
def test_restarts_and_bounds_that_were_not_reached_cannot_hide_a_leak(what, name, change):
    assert [what for what, _ in problems(changed(what, name, change))] == ["cannot be judged"]
