"""The gRPC API as the protos define it, with no client library in between."""

import contextlib
import functools
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness.paths import ROOT
from harness.processes import PATIENCE_S


@functools.cache
def methods(folder="proto", protos=("gpuadmit/v1/admission.proto", "gpuadmit/v1/devices.proto")):
    options = ["--experimental_allow_proto3_optional", "--include_imports", "-o/dev/stdout"]
    compiled = subprocess.check_output(["protoc", *options, *protos], cwd=ROOT / folder)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    files = [pool.FindFileByName(name) for name in protos]
    services = [service for file in files for service in file.services_by_name.values()]
    return {method.name: method for service in services for method in service.methods}


class Api:
    """One connection. `api.Acquire(bytes=1)` calls; `api.future("Acquire", ...)` starts to."""

    def __init__(self, socket, table=None):
        self._methods = table or methods()
        options = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
        ]
        self.channel = grpc.insecure_channel(f"unix:{socket}", options)

    def __getattr__(self, name):
        def call(timeout=PATIENCE_S, **fields):
            stub, request = self._prepare(name, fields)
            return stub(request, timeout=timeout)

        return call

    def future(self, name, timeout=2 * PATIENCE_S, **fields):
        stub, request = self._prepare(name, fields)
        return stub.future(request, timeout=timeout)

    def close(self):
        self.channel.close()

    def _prepare(self, name, fields):
        method = self._methods[name]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{method.containing_service.full_name}/{name}"
        return kind(path, request.SerializeToString, response.FromString), request(**fields)


@contextlib.contextmanager
def rpc_error(code, text=""):
    """Expects a call to fail with the status `code` and with `text` in its message."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert text in caught.value.details()
