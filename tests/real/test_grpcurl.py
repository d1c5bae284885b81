"""A generic gRPC client needs no proto file."""

import json

import pytest

from harness import H100_GRANTABLE


@pytest.fixture
def grpcurl(install, offline):
    install("grpcurl", "grpcurl")
    return [*offline, "grpcurl"]


def test_grpcurl_lists_reads_and_takes_a_lease(h100, grpcurl):
    def call(method, **fields):
        target = f"unix://{h100.socket}"
        return h100.run(*grpcurl, "-plaintext", "-d", json.dumps(fields), target, method).stdout

    services = set(call("list").split())
    assert {"gpuadmit.v1.Admission", "gpuadmit.v1.Devices", "grpc.health.v1.Health"} <= services
    assert f'"{H100_GRANTABLE}"' in call("gpuadmit.v1.Devices/ListRecords")
    answer = call("gpuadmit.v1.Admission/Acquire", bytes=1 << 30, lease_only=True, ttl_ms=60_000)
    assert h100.grant_ids() == [json.loads(answer)["grant"]["id"]]
    assert json.loads(call("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
