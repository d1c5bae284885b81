"""Every field of AcquireRequest gets through each client. A new one is found in the descriptor."""

import re
import subprocess

import pytest

import gpuadmit
from harness import BUILD, ROOT, GiB
from harness.api import methods
from harness.paths import SANITIZER_FLAGS
from harness.stand_in_daemon import StandInDaemon

FIELDS = {field.name: field for field in methods()["Acquire"].input_type.fields}
NOT_IN_LIBRARIES = {"dry_run": "acquire() returns a grant that is held, and a dry run holds none"}
IN_LIBRARIES = [name for name in FIELDS if name not in NOT_IN_LIBRARIES]
IN_THE_SIZE = {"share_ppm": "50%", "auto_size": "auto"}


@pytest.fixture
def daemon(host, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with StandInDaemon(host, Acquire={"refusal": {"reason": "NEVER_FITS"}}) as server:
        yield server


def values_in(request):
    return {
        field.name: value if isinstance(value, str | int) else list(value)
        for field, value in request.ListFields()
    }


def sample(name):
    """A value that no other field has, as the API, Python and C++ write it."""
    field = FIELDS[name]
    number = 2_000_000 + field.number
    if name == "min_capability":
        return "8.6", "8.6", "gpuadmit::Capability{8, 6}"
    if name.endswith("_ms"):
        return number, f"{number}ms", f"gpuadmit::Duration({number})"
    if name == "accepts_mig":
        return False, False, "false"
    if field.type == field.TYPE_BOOL:
        return True, True, "true"
    if field.type == field.TYPE_STRING and field.default_value == []:
        return [name, "é"], [name, "é"], f'{{"{name}", "é"}}'
    if field.type == field.TYPE_STRING:
        return name, name, f'"{name}"'
    number = -number if field.type == field.TYPE_INT32 else number
    return number, number, str(number)


def assert_each_changed_only_its_field(requests, names=IN_LIBRARIES):
    plain, *others = (values_in(request) for request in requests)
    for name, values in zip(names, others, strict=True):
        random_id = {"request_id": values["request_id"]}
        assert values == plain | random_id | {name: sample(name)[0]}


def test_the_python_library_sends_every_field(host, daemon):
    names = [name for name in IN_LIBRARIES if name not in IN_THE_SIZE]
    for options in [{}, *({name.removesuffix("_ms"): sample(name)[1]} for name in names)]:
        with pytest.raises(gpuadmit.Refused):
            gpuadmit.Client(host.socket).acquire(options.pop("bytes", GiB), **options)
    assert_each_changed_only_its_field(with_whole_waits(daemon.requests["Acquire"]), names)
    for name, size in IN_THE_SIZE.items():
        with pytest.raises(gpuadmit.Refused):
            gpuadmit.Client(host.socket).acquire(size)
        assert name in values_in(daemon.requests["Acquire"].pop())


def test_the_cpp_library_sends_every_field(host, daemon):
    settings = [
        "",
        *(f"in.{name.removesuffix('_ms')} = {sample(name)[2]}" for name in IN_LIBRARIES),
    ]
    calls = "".join(
        f"{{ gpuadmit::AcquireRequest in{{.bytes = gpuadmit::kGiB}}; {setting};"
        "  if (gpuadmit::Client().acquire(in)) return 1; }\n"
        for setting in settings
    )
    source = host.write("fields.cc", f'#include "client/client.h"\nint main() {{\n{calls}}}\n')
    program, library = host.folder / "fields", BUILD / "lib"
    options = [f"-I{ROOT}", f"-L{library}", "-lgpuadmit", f"-Wl,-rpath,{library}"]
    options += SANITIZER_FLAGS
    subprocess.run(["c++", "-std=c++20", source, "-o", program, *options], check=True)
    host.run(program)
    assert_each_changed_only_its_field(with_whole_waits(daemon.requests["Acquire"]))


def with_whole_waits(requests):
    """A client sends what is left of its wait, so up to ten seconds are added back."""
    whole = sample("wait_ms")[0]
    for request in requests:
        if whole - 10_000 < request.wait_ms < whole:
            request.wait_ms = whole
    return requests


def test_the_command_line_sends_every_field_and_every_option_changes_one(host, daemon):
    # By the kind of value that the help shows. Other kinds take a number.
    values = {"": [], "TIME": ["7h"], "SIZE[..SIZE]": ["2GiB..3GiB"], "SIZE": ["7GiB"]}
    values |= {"X.Y": ["8.6"], "URL": ["http://127.0.0.1:1/"], "NAME": ["vllm"]}
    # These concern the command's own work, and not its request.
    local_options = {"--help", "--help-all", "--socket", "--json", "--ignore-faults"}
    local_options |= {"--enforce", "--no-enforce", "--requeue", "--no-notify"}
    sent = {"requeues"}  # only after a recall: tests/run/test_recalled.py

    def request_of(command, *words):
        mem = [] if "--mem" in words else ["--mem", "1GiB"]
        tail, status = (["--", "true"], 125) if command == "run" else ([], 4)
        host.cli(command, *mem, *words, *tail, status=status)
        request = values_in(daemon.requests["Acquire"].pop())
        sent.update(request)
        # The id is random unless it is given, and a dry run has none.
        return request | {"request_id": request.get("request_id") == "7"}

    for command in ("acquire", "run"):
        plain = request_of(command)
        shown = host.cli(command, "--help").stdout
        options = re.findall(r"(?m)^  (--[a-z-]+)(?: ([A-Z]\S*))?", shown)
        assert len(options) > 10
        for option, kind in options:
            if option not in local_options:
                assert request_of(command, option, *values.get(kind, ["7"])) != plain, option
        for size in IN_THE_SIZE.values():
            request_of(command, "--mem", size, "--label", "x")
    assert sent == set(FIELDS)


@pytest.mark.parametrize(("words", "refuses"), [([], True), (["--wait", "forever"], False)])
def test_run_encloses_its_command_and_refuses_a_deadlock_unless_told_to_wait(
    host, daemon, words, refuses
):
    host.cli("run", "--mem", "1GiB", *words, "--", "true", status=125)
    host.cli("acquire", "--mem", "1GiB", *words, status=4)
    flags = [(one.encloses_command, one.refuse_deadlock) for one in daemon.requests["Acquire"]]
    assert flags == [(True, refuses), (False, False)]
