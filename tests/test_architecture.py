"""The code is laid out as docs/architecture.md says."""

import re

from harness import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
FOLDERS = re.findall(
    r"^\| `(\S+)/` \|", PAGE.partition("## Folders")[2].partition("\n## ")[0], re.M
)
SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for top in ("client", "core", "daemon", "examples", "os", "proto")
    for pattern in ("*.h", "*.cc")
    for path in (ROOT / top).rglob(pattern)
}
# It only starts one of the daemon's roles, and so is above them all.
MAIN = "daemon/main.cc"


def may_include(folder, other):
    if other.startswith(f"{folder}/"):
        return True
    tops = {name.partition("/")[0] for name in (folder, other)}
    return tops != {"client", "daemon"} and FOLDERS.index(other) <= FOLDERS.index(folder)


def test_the_table_has_every_folder_of_code():
    found = {str(path.parent) for path in SOURCES if str(path) != MAIN}
    assert found | {"client/python"} == set(FOLDERS)


def test_a_folder_includes_only_those_above_it():
    includes = [
        (path, other)
        for path, text in SOURCES.items()
        for other in re.findall(r'^#include "(.+)/', text, re.M)
        if other in FOLDERS and str(path) != MAIN
    ]
    assert len(includes) > len(SOURCES)
    assert [
        (path, other) for path, other in includes if not may_include(str(path.parent), other)
    ] == []


def test_core_has_no_io_clock_thread_or_protobuf():
    banned = (
        r"#include <(sys/|grpc|google|boost/asio|spdlog|sqlite|unistd|fstream|iostream|filesystem"
    )
    banned += r"|thread|mutex|future)|\.pb\.h|::now\("
    core = {path: text for path, text in SOURCES.items() if path.parts[0] == "core"}
    assert core
    assert [path for path, text in core.items() if re.search(banned, text)] == []


def test_every_header_opens_with_its_job():
    headers = {path: text for path, text in SOURCES.items() if path.suffix == ".h"}
    assert headers
    assert [path for path, text in headers.items() if not text.startswith("// ")] == []


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`(\w+/[\w./]*)`", PAGE)
    assert len(paths) > len(FOLDERS)
    assert [path for path in paths if not (ROOT / path).exists()] == []
