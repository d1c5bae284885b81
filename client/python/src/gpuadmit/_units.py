"""Sizes and durations, read exactly as the command line reads them (core/base/units.cc)."""

import math
import operator
import re
from datetime import timedelta
from typing import SupportsIndex, TypeAlias

from gpuadmit._errors import InvalidArgument

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
# The longest duration anywhere, ten years. As a wait it means "without limit".
FOREVER_MS = 3650 * 86_400_000

Size: TypeAlias = str | SupportsIndex
Duration: TypeAlias = str | float | timedelta

_BLANK = " \t\r\n"
_NUMBER = "0123456789._"
_TIME_PART = re.compile(r"([0-9._]*)[ \t\r\n]*([dhimns]*)[ \t\r\n]*")
_TIME_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "min": 60_000, "s": 1000, "ms": 1}
_SIZE_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtp", 1)
    for ending, base in (("", KiB), ("i", KiB), ("ib", KiB), ("b", 1000))
}


def _invalid(text: str, problem: str) -> InvalidArgument:
    return InvalidArgument(f'"{text[:80]}{"..." if len(text) > 80 else ""}" {problem}')


def _plain(text: str) -> str:
    if text.strip(_BLANK).startswith("-"):
        raise _invalid(text, "is negative")
    if "," in text:
        problem = "has a comma, which could mark decimals or thousands; write 1.5 or 1500"
        raise _invalid(text, problem)
    # Beyond ASCII, lower() would make a k of the Kelvin sign.
    return text.strip(_BLANK).lower() if text.isascii() else "?"


def _scaled(number: str, unit: int | None) -> int | None:
    """`number` times `unit`, exact and rounded down."""
    whole, _, fraction = number.replace("_", "").partition(".")
    if unit is None or not (whole + fraction).isdigit() or number != number.strip("_"):
        return None
    part = 0
    for digit in reversed(fraction):
        part = (part + unit * int(digit)) // 10
    # 21 digits are past every limit, and int() refuses thousands of them.
    return int(whole.lstrip("0")[:21] or 0) * unit + part


def parse_size(size: Size) -> int:
    """Bytes. "20GiB", "20Gi" and "20G" are binary, "20GB" is decimal, and an integer is bytes."""
    if isinstance(size, bool) or not isinstance(size, str | SupportsIndex):
        raise InvalidArgument(f'{size!r} is not a size; give whole bytes, or text like "20GiB"')
    text = size if isinstance(size, str) else str(operator.index(size))
    plain = _plain(text)
    rest = plain.lstrip(_NUMBER)
    number, unit = plain.removesuffix(rest), _SIZE_UNITS.get(rest.strip(_BLANK))
    count = _scaled(number, unit)
    if count is None:
        raise _invalid(text, "is not a size; write it like 20GiB, 1.5GiB, 500MB or 1048576B")
    if count >= 1 << 64:
        raise _invalid(text, "is too large: a size must fit in 64 bits")
    if unit == 1 and number.partition(".")[2].strip("0_"):
        raise _invalid(text, "is not a whole number of bytes; add a unit, such as GiB")
    return count


def parse_request_size(size: Size) -> int:
    """As parse_size, but 0 is an error, and a bare number below 1 MiB has lost its unit."""
    count = parse_size(size)
    text = size if isinstance(size, str) else str(count)
    if count == 0:
        raise _invalid(text, "must be more than 0 bytes")
    if count < MiB and not text.strip(_BLANK).strip(_NUMBER):
        advice = f"did you mean {count}GiB or {count}MiB? For bytes, write {count}B"
        raise _invalid(text, f"has no unit; {advice}")
    return count


def parse_share(text: str) -> int:
    """Millionths, of "50%", "12.5%" or "all"."""
    plain = _plain(text)
    if plain == "all":
        return 1_000_000
    rest = plain.lstrip(_NUMBER)
    count = _scaled(plain.removesuffix(rest), 10_000)
    if count is None or rest.strip(_BLANK) != "%":
        raise _invalid(text, "is not a share; write it like 50% or 12.5%")
    if count == 0:
        raise _invalid(text, "is nothing; write a share above 0%, such as 25%, or a size")
    if count > 1_000_000:
        advice = "write at most 100% or all, which is on each GPU, and ask for more GPUs"
        raise _invalid(text, f"is more than a GPU; {advice}")
    return count


def _is_share(text: str) -> bool:
    return "%" in text or text.strip(_BLANK).lower() == "all"


def parse_least(size: Size) -> dict[str, int]:
    """The fields of an AcquireRequest for what --mem takes alone, or before the dots of a range."""
    if not isinstance(size, str):
        return {"bytes": parse_request_size(size)}
    if (plain := size.strip(_BLANK)).lower().startswith("auto"):
        word, colon, first = plain.partition(":")
        if word.strip(_BLANK).lower() != "auto" or (colon and (not first or _is_share(first))):
            raise _invalid(size, "is not auto, or auto with a first size, such as auto:20GiB")
        return {"auto_size": True, "bytes": parse_request_size(first) if first else 0}
    return (
        {"share_ppm": parse_share(size)} if _is_share(size) else {"bytes": parse_request_size(size)}
    )


def parse_most(size: Size) -> int:
    """What comes after those dots."""
    if isinstance(size, str) and size.strip(_BLANK).lower() in ("", "all", "100%"):
        return (1 << 64) - 1
    if isinstance(size, str) and _is_share(size):
        raise _invalid(size, "is a share; end a range in a size, or in .. for all that fits")
    return parse_request_size(size)


def _text_ms(text: str) -> int:
    rest, total = _plain(text), 0
    if rest == "0":
        return 0
    for number, unit in _TIME_PART.findall(rest)[:-1] or [("", "")]:
        part = _scaled(number, _TIME_UNITS.get(unit))
        if part is None:
            raise _invalid(text, "is not a duration; give a unit, like 500ms, 30s, 5m, 8h or 7d")
        total += part
    if total > FOREVER_MS:
        raise _invalid(text, "is too long: the most is 3650d")
    return total


def milliseconds(duration: Duration) -> int:
    if isinstance(duration, str):
        return _text_ms(duration)
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        advice = 'give 0 or more seconds, a timedelta, or text like "5m"'
        raise InvalidArgument(f"{duration!r} is not a duration; {advice}")
    return math.ceil(round(min(seconds * 1000, FOREVER_MS), 3))


def wait_milliseconds(wait: Duration) -> int:
    return FOREVER_MS if isinstance(wait, str) and wait.lower() == "forever" else milliseconds(wait)


def parse_duration(duration: Duration) -> timedelta:
    """Reads "500ms", "30s", "5m", "1h30m", "2d" or "0". A number is seconds."""
    return timedelta(milliseconds=milliseconds(duration))
