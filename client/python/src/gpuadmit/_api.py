"""The API's messages, made from the descriptors that were compiled with the package."""

import dataclasses
from importlib import resources
from typing import Any, TypeAlias, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gpuadmit._errors import Refused
from gpuadmit._values import DeviceStatus, Ending, GrantDevice, Shortfall, Use, WaiterAhead

Message: TypeAlias = Any
Value = TypeVar("Value", DeviceStatus, GrantDevice, Shortfall, Use, WaiterAhead)


@dataclasses.dataclass(frozen=True)
class Method:
    path: str
    request: type[Message]
    response: type[Message]


def _load() -> tuple[dict[str, Method], dict[str, type[Message]]]:
    compiled = resources.files("gpuadmit").joinpath("api.binpb").read_bytes()
    # Not the default pool, where a program may have its own build of the same protos.
    pool = descriptor_pool.DescriptorPool()
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    for file in files:
        pool.AddSerializedFile(file.SerializeToString())
    classes = message_factory.GetMessageClassesForFiles([file.name for file in files], pool)
    methods = {
        method.name: Method(
            f"/{service}/{method.name}",
            classes[method.input_type.full_name],
            classes[method.output_type.full_name],
        )
        for service in ("gpuadmit.v1.Admission", "gpuadmit.v1.Devices")
        for method in pool.FindServiceByName(service).methods
    }
    return methods, classes


# Older protobuf runtimes crash on a field whose class nobody has made and kept.
METHODS, _CLASSES = _load()


def field(message: Message, name: str) -> Any:
    """A field's value, with an enum by its name, and None for what is absent."""
    about, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if about.enum_type:
        # A newer daemon may know more names.
        known = about.enum_type.values_by_number.get(value)
        return known.name if known else str(value)
    if name in ("uses", "blocking_grants", "would_recall"):
        return tuple(value_of(Use, use) for use in value)
    if name == "users":
        return tuple(value)
    if name == "holder":
        return value_of(Use, value)
    if name == "shortfall":
        return value_of(Shortfall, value) if message.HasField(name) else None
    if name == "waiter":
        # The API gives it no kind. Its bytes are those that it would be granted.
        return dataclasses.replace(value_of(Use, value), kind="GRANTED")
    return None if about.containing_oneof and not message.HasField(name) else value


def value_of(kind: type[Value], message: Message) -> Value:
    return kind(*(field(message, each.name) for each in dataclasses.fields(kind)))


def ending_of(message: Message) -> Ending:
    """Of a grant or a refusal that has one."""
    ending = message.ending
    return Ending(field(ending, "reason") if ending.reason else "UNKNOWN", ending.message)


def grant_of(response: Message) -> Message:
    """The grant in an answer. A refusal is raised."""
    if not response.HasField("refusal"):
        return response.grant
    refusal = response.refusal
    raise Refused(
        refusal.message,
        field(refusal, "reason"),
        refusal.waiting_can_help,
        tuple(value_of(DeviceStatus, device) for device in refusal.devices),
        refusal.arithmetic,
        ending_of(refusal) if refusal.HasField("ending") else None,
        value_of(WaiterAhead, refusal.waiter_ahead) if refusal.HasField("waiter_ahead") else None,
        field(refusal, "would_recall"),
    )
