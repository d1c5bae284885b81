"""The Python package reads sizes and durations as the C++ of the command line does."""

import random
from datetime import timedelta

import pytest

import gpuadmit
from gpuadmit._units import parse_request_size
from harness.workers import WORKERS

SIZES = {
    "20GiB": 20 << 30,
    " 20 gi ": 20 << 30,
    "20G": 20 << 30,
    "20GB": 20 * 10**9,
    "1.5GiB": 3 << 29,
    "0.1GiB": 107374182,
    "1_048_576": 1 << 20,
    "20 bytes": 20,
    "18446744073709551615": 2**64 - 1,
    "0" * 5000 + "1.0" + "0" * 5000 + "KiB": 1024,
}
DURATIONS = {"500ms": 500, "1.5s": 1500, "1h 30 min": 5_400_000, "0": 0, "3650d": 3650 * 86_400_000}
ODD = ["", "-1GiB", "1,5G", "20", "0", "1.5", "1e9", "20GiB..", "18446744073709551616", "3651d"]
ODD += ["9" * 5000, "\N{FULLWIDTH DIGIT TWO}GiB", "1\N{KELVIN SIGN}", "1\N{NO-BREAK SPACE}s"]
NUMBERS = ["0", "1", "20", "007", "1048576", "99999999999999999999", ".", ".5", ".0000001", "_"]
UNITS = ["b", "B", "k", "M", "Gi", "GiB", "gb", "T", "PiB", "E", "bytes", "ms", "s", "m", "min"]
UNITS += ["H", "d", "n", "i", "", "", " ", "\t", "-", "+", "x"]


def python_answer(kind, text):
    try:
        if kind == "size":
            return f"ok {parse_request_size(text)}"
        return f"ok {gpuadmit.parse_duration(text) // timedelta(milliseconds=1)}"
    except gpuadmit.InvalidArgument as error:
        return f"InvalidArgument {error}"


def random_text(chance):
    def part():
        number = "".join(chance.choices(NUMBERS, k=chance.choice([1, 1, 2, 3])))
        return number + chance.choice(["", "", " "]) + chance.choice(UNITS)

    return "".join(part() for _ in range(chance.choice([1, 1, 1, 2, 3])))


@pytest.mark.parametrize(("kind", "known"), [("size", SIZES), ("duration", DURATIONS)])
def test_both_give_the_same_value_or_the_same_complaint(host, kind, known):
    assert {text: python_answer(kind, text) for text in known} == {
        text: f"ok {value}" for text, value in known.items()
    }
    chance = random.Random(1)
    texts = [*SIZES, *DURATIONS, *ODD, *(random_text(chance) for _ in range(20_000))]
    lines = host.write("lines", "".join(f"parse {kind} {text}\n" for text in texts))
    with lines.open() as stdin:
        answers = host.run(*WORKERS["cpp"], "0", stdin=stdin).stdout.splitlines()
    assert 1000 < sum(answer.startswith("ok") for answer in answers) < 19_000
    for text, answer in zip(texts, answers, strict=True):
        assert python_answer(kind, text).replace("\t", r"\x09") == answer
