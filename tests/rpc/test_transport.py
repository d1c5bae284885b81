"""What the daemon does with gRPC itself: health checks, bursts, and the libraries' log lines."""

import grpc
import pytest

from harness import MiB, rpc_error
from harness.processes import PATIENCE_S

# grpc.health.v1's messages have one field each.
SERVING, NOT_SERVING, SERVICE_UNKNOWN = (bytes([0x08, status]) for status in (1, 2, 3))


def health(host, method, service):
    kind = host.api.channel.unary_stream if method == "Watch" else host.api.channel.unary_unary
    request = bytes([0x0A, len(service)]) + service.encode()
    return kind(f"/grpc.health.v1.Health/{method}")(request, timeout=PATIENCE_S)


def test_a_health_check_knows_the_daemon_and_its_services(h100):
    for service in ("", "gpuadmit.v1.Admission", "gpuadmit.v1.Devices"):
        assert health(h100, "Check", service) == SERVING
    with rpc_error("NOT_FOUND"):
        health(h100, "Check", "other")


def test_a_health_watcher_is_told_when_the_daemon_stops(h100):
    staying, leaving = (health(h100, "Watch", service) for service in ("", "other"))
    assert (next(staying), next(leaving)) == (SERVING, SERVICE_UNKNOWN)
    leaving.cancel()
    h100.stop()
    assert list(staying) == [NOT_SERVING]


def test_an_unknown_method_is_unimplemented(h100):
    with rpc_error("UNIMPLEMENTED"):
        h100.api.channel.unary_unary("/gpuadmit.v1.Admission/Other")(b"", timeout=PATIENCE_S)


def test_every_call_of_a_burst_is_answered(h100):
    calls = [h100.api.future("Acquire", bytes=MiB, dry_run=True) for _ in range(4000)]
    assert {call.result().grant.bytes for call in calls} == {MiB}


@pytest.mark.parametrize(("level", "lines"), [("info", 0), ("debug", 20)])
def test_protobufs_complaints_about_a_client_are_logged_only_when_debugging(host, level, lines):
    host.start(config=f'log_level = "{level}"')
    release = host.api.channel.unary_unary("/gpuadmit.v1.Admission/Release")
    for _ in range(20):
        with pytest.raises(grpc.RpcError):
            release(b"\x0a\x01\xff", timeout=PATIENCE_S)  # a grant id that is not UTF-8
    host.stop()
    complaints = [line for line in host.log().splitlines() if "UTF-8" in line]
    assert len(complaints) == lines
    assert all(" debug: " in line for line in complaints)
