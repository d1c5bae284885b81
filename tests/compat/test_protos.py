"""Every RPC, field and enum value of the released protos is there as it was."""

import subprocess

from google.protobuf.descriptor_pb2 import FileDescriptorSet


def declarations(installation):
    """The declarations of an installation's protos, each as a tuple of all that callers rely on."""
    include = installation / "include"
    protos = [path.relative_to(include) for path in include.rglob("*.proto")]
    protoc = ["protoc", "--experimental_allow_proto3_optional", "-o/dev/stdout"]
    compiled = subprocess.check_output([*protoc, *protos], cwd=include)
    for file in FileDescriptorSet.FromString(compiled).file:
        scope = f"{file.name}:{file.package}"
        yield from types_in(scope, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                shape = (
                    rpc.input_type,
                    rpc.client_streaming,
                    rpc.output_type,
                    rpc.server_streaming,
                )
                yield ("rpc", f"{scope}.{service.name}.{rpc.name}", *shape)


def types_in(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield ("value", f"{scope}.{enum.name}.{value.name}", value.number)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield from types_in(name, message.nested_type, message.enum_type)
        for field in message.field:
            # An `optional` field is in a oneof of its own.
            oneof = field.HasField("oneof_index") and message.oneof_decl[field.oneof_index].name
            shape = (field.number, field.label, field.type, field.type_name, field.json_name, oneof)
            yield ("field", f"{name}.{field.name}", *shape)


def test_every_released_declaration_is_unchanged(released, current):
    promised = set(declarations(released))
    assert {declaration[0] for declaration in promised} == {"rpc", "field", "value"}
    assert promised - set(declarations(current)) == set()
