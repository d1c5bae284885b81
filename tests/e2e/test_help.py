"""The pages of `gpuadmit --help`."""

import re

import pytest


def groups_in_help(host):
    """The commands under each heading."""
    sections = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", host.cli("--help").stdout)
    groups = {heading: re.findall(r"(?m)^  ([a-z]+)  ", lines) for heading, lines in sections}
    return {heading: commands for heading, commands in groups.items() if commands}


def test_the_commands_are_grouped_by_who_uses_them(host):
    assert list(groups_in_help(host).values()) == [
        ["run", "serve", "cancel", "recall"],
        ["acquire", "release", "renew", "resize", "idle", "busy", "ready"],
        ["status", "grants", "usage", "events", "records", "doctor"],
        ["reload", "drain", "resume", "reset", "calibrate", "detach", "attach"],
    ]


def test_every_page_fits_eighty_columns(host):
    commands = [command for group in groups_in_help(host).values() for command in group]
    assert commands
    for words in [["--help"], ["--help-all"], *([command, "--help"] for command in commands)]:
        page = host.cli(*words).stdout
        assert "\n  --json " in page
        assert [line for line in page.splitlines() if len(line) > 80] == []


@pytest.mark.parametrize(
    ("command", "needs"),
    [
        ("run", "--mem SIZE[..SIZE] -- COMMAND..."),
        ("resize", "ID SIZE"),
        ("cancel", "ID..."),
        ("records", "[DEVICE]"),
    ],
)
def test_the_usage_line_shows_what_a_command_needs(host, command, needs):
    page = host.cli(command, "--help").stdout
    assert f"Usage: gpuadmit {command} [OPTIONS] {needs}" in page.splitlines()


@pytest.mark.parametrize(
    ("command", "option", "others"),
    [("acquire", "--pod", ["--cgroup", "--pid"]), ("calibrate", "--force", ["--write"])],
)
def test_an_option_names_those_that_it_needs_or_excludes(host, command, option, others):
    page = host.cli(command, "--help").stdout
    [description] = re.findall(rf"(?m)^  {option} (.*(?:\n {{10,}}.*)*)", page)
    assert re.findall(r"--[a-z-]+", description) == others
