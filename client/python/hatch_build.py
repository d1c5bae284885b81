"""Compiles the repository's protos into the descriptor set that the package loads.

Generated modules would refuse every protobuf runtime older than their compiler. Descriptors load
in any.
"""

import tempfile
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

DESCRIPTORS = "gpuadmit/api.binpb"
SERVICES = ["gpuadmit/v1/admission.proto", "gpuadmit/v1/devices.proto"]


class CompileProtos(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.scratch = tempfile.TemporaryDirectory()
        compiled = root / "src" / DESCRIPTORS
        # An sdist has no protos, and carries them compiled.
        if not (root / "PKG-INFO").exists():
            if version != "editable":
                compiled = Path(self.scratch.name, compiled.name)
            protos = (root / "../../proto").resolve()
            words = ["protoc", f"-I{protos}", "--include_imports", f"-o{compiled}"]
            if protoc.main([*words, *(str(protos / service) for service in SERVICES)]) != 0:
                raise RuntimeError(f"cannot compile {protos}; build from a whole checkout")
        if version != "editable":
            folder = "src/" if self.target_name == "sdist" else ""
            build_data["force_include"][str(compiled)] = folder + DESCRIPTORS

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
