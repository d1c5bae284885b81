"""The one file in which every process of a soak notes what it does and sees."""

import json
import os
import time
from collections import defaultdict
from types import SimpleNamespace

VARIABLE = "SOAK_EVIDENCE"


def note(what, **facts):
    """One write appends the line, so the lines of several processes never mix."""
    line = json.dumps({"what": what, "time": time.time()} | facts) + "\n"
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(line.encode())


class Evidence:
    """`evidence["fault"]` is the notes of that kind, oldest first, with their facts as fields."""

    def __init__(self, notes):
        self._notes = defaultdict(list)
        for one in sorted(notes, key=lambda one: one["time"]):
            self._notes[one["what"]].append(SimpleNamespace(**one))

    @classmethod
    def read(cls, path):
        with open(path) as file:
            return cls(json.loads(line) for line in file if line.endswith("\n"))

    def __getitem__(self, what):
        return self._notes[what]
