"""A program written against the released C++ library runs with this one, rebuilt or not."""

import concurrent.futures
import contextlib
from pathlib import Path

import grpc
import pytest
from google.protobuf import message_factory

from harness import GiB
from harness.api import methods
from harness.paths import SANITIZER_FLAGS

LIBRARY = "lib/libgpuadmit.so.0"
COMPILER = ["c++", "-std=c++20", "-Wall", "-Wextra", "-Werror"]

# Something that a program may have used of each released header, with no other included.
HEADERS = {
    "client.h": "Result<Grant, Failure> f(Client c) { return c.acquire({.bytes = kGiB}); }",
    "reservation.h": "Bytes f(const Reservation& r) { return r.bytes(); }",
    "core/device_status.h": "auto f(DeviceStatus d) { return describe(d.uses[0]); }",
    "core/ending.h": "Ending e{EndReason::kAbandoned, {}};",
    "core/refusal.h": "bool f(Refusal r) { return r.reason == RefusalReason::kClosing; }",
    "core/result.h": "Status f() { return Error{ErrorCode::kInternal, {}}; }",
    "core/units.h": "Capability c = *parse_capability(format_size(saturating_add(kKiB, 1)));"
    "static_assert(clamp_span(saturating_mul(saturating_sub(kMaxBytes, 1), kMiB)) == kForever);",
}

# In the program's request, and in the mock's answers, most fields have their number as their value.
REQUEST = {"bytes": 1, "max_bytes": 2, "devices": ["3", "three"], "min_capability": "4.0"}
REQUEST |= {"gpu_count": 5, "priority": 6, "label": "7", "wait_ms": 8000, "request_id": "9"}
REQUEST |= {"pid": 10, "ttl_ms": 13000, "processes": 14, "streams": 15, "gate_timeout_ms": 18000}
FLAGS = ("adopt", "lease_only", "pack", "gate")
USE = {"kind": 1, "bytes": 2, "pid": 3, "user": "4", "name": "5", "grant_id": "6"}
DEVICE_LINES = [
    "1|2|3|4|5|6|7|8|9|10|11|12|13|14|15|16|17|18|19|20|21|1|23|24|2|26",
    *["1|2|3|4|5|6"] * 2,
]


def numbered_device():
    fields = methods()["GetStatus"].output_type.fields_by_name["devices"].message_type.fields
    kinds = {fields[0].TYPE_STRING: str, fields[0].TYPE_BOOL: bool}
    device = {one.name: kinds.get(one.type, int)(one.number) for one in fields if one.number <= 26}
    return device | {"uses": [USE, USE]}


@contextlib.contextmanager
def mock_daemon(socket):
    """Refuses each Acquire, with every field set. It yields the list of requests so far."""
    requests = []
    # Every list has two entries, as only the second shows that a struct's size has changed.
    devices = [numbered_device()] * 2
    refusal = {"reason": "GRANT_ENDED", "waiting_can_help": True, "message": "why"}
    refusal |= {"devices": devices, "ending": {"reason": "REBOOTED", "message": "how"}}

    def handler(method, answer):
        def handle(request, _context):
            requests.append(request)
            return message_factory.GetMessageClass(method.output_type)(**answer).SerializeToString()

        parse = message_factory.GetMessageClass(method.input_type).FromString
        handlers = {method.name: grpc.unary_unary_rpc_method_handler(handle, parse)}
        return grpc.method_handlers_generic_handler(method.containing_service.full_name, handlers)

    answers = {"Acquire": {"refusal": refusal}, "GetStatus": {"devices": devices}}
    handlers = [handler(methods()[name], answer) for name, answer in answers.items()]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), handlers)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        yield requests
    finally:
        server.stop(None).wait()


def check_that_every_field_crosses(host, program, env):
    socket = host.folder / "mock"
    with mock_daemon(socket) as requests:
        printed = host.run(program, "fields", env=env | {"GPUADMIT_SOCKET": str(socket)}).stdout
    for request, flag in zip(requests[:-1], FLAGS, strict=True):
        expected = REQUEST | {one: one == flag for one in FLAGS}
        # The library sends what is left of the wait.
        assert 0 < request.wait_ms <= expected.pop("wait_ms")
        assert {name: getattr(request, name) for name in expected} == expected
    refused = ["7|10|1|why|6|how", *DEVICE_LINES * 2]
    assert printed.splitlines() == refused * len(FLAGS) + DEVICE_LINES * 2


def check_that_it_holds_a_grant(host, program, env):
    holder = host.start("workstation").spawn(program, "hold", env=env)
    assert holder.line() == f"1-1|{2 * GiB}|1|1"
    (grant,) = host.grants()
    assert (grant["pid"], grant["bytes"], grant["gate"]) == (holder.pid, 3 * GiB, "READY")
    for ordinal, device in enumerate(grant["devices"]):
        assert holder.line() == f"{device['uuid']}|{ordinal}|0|1|{device['visible_bytes']}"
    assert holder.line() == f"{2 * GiB}|0|1"
    host.sim("xid", 1, 119)
    done = holder.finish()
    assert (done.returncode, done.stderr) == (0, "")
    values = f"1.0 GiB|1.0 GiB ({GiB} bytes)|1h30m|9.0"
    assert done.stdout.splitlines() == ["1|0", "1|1|1", values]


@pytest.mark.parametrize(
    ("built_with", "run_with"),
    [("released", "released"), ("released", "current"), ("current", "current")],
)
def test_a_released_program_works(host, released, current, built_with, run_with):
    installations = {"released": released, "current": current}
    built_with, run_with = installations[built_with], installations[run_with]
    program, source = host.folder / "program", Path(__file__).with_name("program.cc")
    words = [*COMPILER, *SANITIZER_FLAGS, f"-I{built_with}/include", source, built_with / LIBRARY]
    compiled = host.spawn(*words, "-o", program).finish(180)
    assert compiled.returncode == 0, compiled.stderr

    env = {"LD_LIBRARY_PATH": f"{run_with}/lib", "LD_BIND_NOW": "1"}
    assert f"=> {run_with / LIBRARY} " in host.run("ldd", program, env=env).stdout
    check_that_every_field_crosses(host, program, env)
    check_that_it_holds_a_grant(host, program, env)


def test_the_library_exports_every_released_symbol(host, released, current):
    def symbols(installation):
        nm = ["nm", "--dynamic", "--defined-only", "--demangle", "--format=just-symbols"]
        return set(host.run(*nm, installation / LIBRARY).stdout.splitlines())

    promised = symbols(released)
    assert "gpuadmit::Grant::release()" in promised
    assert promised - symbols(current) == set()


def test_each_released_header_can_be_included_alone_by_its_path(host, released, current):
    folder = released / "include/gpuadmit"
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.h")} == set(HEADERS)
    for header, code in HEADERS.items():
        text = f"#include <gpuadmit/{header}>\nusing namespace gpuadmit;\n{code}\n"
        host.run(*COMPILER, "-fsyntax-only", f"-I{current}/include", host.write("use.cc", text))
