"""The released flags, config keys, class files and machine files are accepted."""

import re

import pytest

from harness import BIN, free_port
from harness.compare import differences
from harness.paths import put_on_path


def flags_in_help(host, *command):
    text = host.run(*command, "--help").stdout
    entries = re.findall(r"(?m)^ +(-[\w,-]+(?: +--[\w-]+)?)", text)
    return {flag for entry in entries for flag in re.findall(r"--?[\w-]+", entry)}


def test_every_released_flag_is_still_offered_by_its_command(host, released):
    text = host.run(released / "bin/gpuadmit", "--help").stdout
    commands = re.findall(r"(?m)^  ([a-z]+)  ", text)
    assert len(commands) == 16
    for program, *words in [["gpuadmitd"], ["gpuadmit"], *(["gpuadmit", one] for one in commands)]:
        promised = flags_in_help(host, released / "bin" / program, *words)
        assert "--help" in promised
        assert promised - flags_in_help(host, BIN / program, *words) == set(), words


def uncommented_config(release):
    """The released example with every key in force, and with names that exist on any machine."""
    text = (release / "source/config/config.toml").read_text()
    text, count = re.subn(r"(?m)^# (\w+ = |\[\[)", r"\1", text)
    assert count == 37
    for example, ours in {
        "/etc/gpuadmit/classes": str(release / "source/config/classes"),
        "gpuadmin": "root",
        "alice": "root",
        "9402": str(free_port()),
    }.items():
        text = text.replace(example, ours)
    return text


@pytest.mark.parametrize("machine", ["h100", "8xh100", "workstation", "gb10"])
def test_the_released_config_gives_the_records_that_it_gave(host, release, released, machine):
    host.machine = release / f"source/config/machines/{machine}.toml"
    text = uncommented_config(release)
    if "h100" not in machine:
        # Those two lines describe an H100.
        text = re.sub(r"(?m)^(class|match|partition) = .*|^\[\[device\]\]", "", text)
    host.config.write_text(text)

    def records_of(programs, state):
        put_on_path(host, programs)
        host.state = host.folder / state
        host.run(*host.daemon_command("--check-config"))
        records = host.start().records()
        host.stop()
        return records

    promised = records_of(released / "bin", "released")
    assert promised
    assert differences(promised, records_of(BIN, "current"), free={"created_unix_ms"}) == {}
