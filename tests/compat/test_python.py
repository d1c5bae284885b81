"""A program written against the released Python package runs with that one and with this one."""

import json
import sys
from pathlib import Path

import pytest

from harness import ROOT, GiB
from harness.compare import differences

PACKAGE = "client/python/src"
NAMES = """
import gpuadmit, inspect
for module in (gpuadmit, gpuadmit.aio):
    for name in module.__all__:
        thing, members = getattr(module, name), [""]
        if inspect.isclass(thing):
            members += [*dir(thing), *getattr(thing, "__annotations__", ())]
        elif callable(thing):
            members += inspect.signature(thing).parameters
        for member in members:
            if not member.startswith("_"):
                print(module.__name__, name, member)
"""


def test_every_released_name_is_still_there(host, release):
    def names(checkout):
        env = {"PYTHONPATH": str(checkout / PACKAGE)}
        return set(host.run(sys.executable, "-c", NAMES, env=env).stdout.splitlines())

    promised = names(release / "source")
    assert {"gpuadmit Grant try_reserve", "gpuadmit AcquireOptions gate_timeout"} <= promised
    assert promised - names(ROOT) == set()


@pytest.mark.parametrize("version", ["released", "current"])
def test_a_program_acquires_resizes_is_revoked_and_is_refused(host, release, version):
    package = (release / "source" if version == "released" else ROOT) / PACKAGE
    host.start("workstation")
    idle = host.devices()
    script = Path(__file__).with_name("program.py")
    program = host.spawn(sys.executable, script, env={"PYTHONPATH": str(package)})

    def said():
        return json.loads(program.line())

    assert said() == {"package": str(package / "gpuadmit/__init__.py")}
    held = said()
    (grant,) = host.grants()
    expected = {"bytes": 3 * GiB, "pid": program.pid, "priority": 3, "label": "llama"}
    expected |= {"request_id": "every", "processes": 2, "streams": 3, "ttl_ms": 3_600_000}
    expected |= {"gate": "READY", "id": held["id"], "devices": held["devices"]}
    assert differences(expected, grant) == {}
    assert [device["device_ordinal"] for device in held["devices"]] == [0, 1]
    assert (held["bytes"], held["more"]) == (3 * GiB, None)

    host.sim("xid", 1, 119)
    assert said() == {"ending": "DEVICE_FAULTED"}
    refused = said()
    assert (refused["reason"], refused["can_wait"]) == ("NEVER_FITS", False)
    only_in_status = dict.fromkeys(("pod_bytes", "pod_grants", "driver_fixed_bytes"))
    only_in_status |= dict.fromkeys(("fresh", "exclusive", "open_to_caller"))
    assert differences(refused["device"], idle[2] | only_in_status) == {}
    assert said() == {"health": ["HEALTHY", "FAULTED", "HEALTHY"]}
    assert said() == {"granted": 2 * GiB}
    assert program.finish().returncode == 0
    assert host.grants() == []
