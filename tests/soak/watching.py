"""Copies the daemon's events into the evidence, and measures the processes and the state."""

import contextlib
import os
import re
from pathlib import Path

from soak.evidence import note

FOLLOWED = {"GRANTED", "RESIZED", "ENDED", "RECALLED"}


def note_event(event):
    kind, subject = event.Kind.Name(event.kind), event.subject
    if kind in FOLLOWED and subject.name != "pair":
        facts = {"grant": subject.grant_id, "name": subject.name, "bytes": subject.bytes}
        facts |= {"gpus": list(event.device_uuids), "waiter": event.waiter.name}
        note(kind.lower(), time=event.time_unix_ms / 1000, message=event.message, **facts)


def follow_events(rig, _dice):
    """As they come, since the daemon forgets the oldest."""
    last, has_more, is_done = 0, False, False
    while has_more or not is_done:
        is_done = rig.quiet.wait(0 if has_more else 0.25)
        page = rig.call("ListEvents", after_sequence=last)
        for event in page.events:
            note_event(event)
            last = event.sequence
        has_more = bool(page.next_page_token)


def processes(rig):
    """By name. While the daemon has no child or several, none is called the probe."""
    pids = {"serve": rig.served.process.pid, "daemon": rig.host.daemon.pid}
    children = rig.host.probes()
    return pids | ({"probe": children[0]} if len(children) == 1 else {})


def measure_once(rig):
    for process in (rig.host.daemon, rig.served.process):
        assert process.poll() is None, f"{process.args} has ended with {process.returncode}"
    for name, pid in processes(rig).items():
        status = Path(f"/proc/{pid}/status").read_text()
        # The pages of the program's own files come and go as the kernel likes.
        if kib := re.search(r"RssAnon:\s*(\d+)", status):
            descriptors = len(os.listdir(f"/proc/{pid}/fd"))
            note("process", name=name, pid=pid, memory=int(kib[1]) << 10, open=descriptors)
    sizes = {file.name: file.stat().st_size for file in rig.host.state.iterdir()}
    logs = [sizes.pop(name) for name in list(sizes) if name.endswith("-wal")]
    oldest = rig.call("ListEvents", page_size=1).events[0].sequence
    facts = {"files": sum(sizes.values()), "longest_log": max(logs), "oldest_event": oldest}
    note("state", pid=rig.host.daemon.pid, **facts)


def measure(rig, _dice):
    while rig.goes_on(0.5):
        # A probe, a thread or a draft of a file can go while it is looked at.
        with rig.daemon_stays, contextlib.suppress(FileNotFoundError, ProcessLookupError):
            measure_once(rig)


def open_files(rig):
    """What each process has open. A name, unlike a count, says what has leaked."""
    return {
        name: sorted(os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
        for name, pid in processes(rig).items()
    }
