"""What the end-to-end tests share: a daemon on a simulated machine, and processes that use it."""

from harness.api import Api, rpc_error
from harness.host import Host
from harness.machines import H100_GRANTABLE, H100_UUID, H100_VISIBLE, GiB, MiB, gpu, machine
from harness.paths import BIN, BUILD, ROOT
from harness.processes import Process, eventually, free_port

__all__ = [
    "BIN",
    "BUILD",
    "H100_GRANTABLE",
    "H100_UUID",
    "H100_VISIBLE",
    "ROOT",
    "Api",
    "GiB",
    "Host",
    "MiB",
    "Process",
    "eventually",
    "free_port",
    "gpu",
    "machine",
    "rpc_error",
]
