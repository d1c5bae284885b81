"""Stores a little of everything with the daemon as built, for later versions to open.

Run as root, once for each new schema: PYTHONPATH=tests python tests/e2e/stored/write.py schema-N
"""

import json
import shutil
import sys
from pathlib import Path

from harness import GiB, Host
from harness.namespaces import with_boot_id

folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()
host = Host()
host.start("workstation", prefix=with_boot_id(host, "fixture"))
lease = {"lease_only": True, "ttl_ms": 3_600_000}
host.cli("attach", "--was-reset", 0)
host.api.Release(grant_id=host.api.Acquire(bytes=GiB, request_id="ended", **lease).grant.id)
gate = {"gate": True, "gate_timeout_ms": 10**12}
host.api.Acquire(bytes=30 * GiB, label="gated", request_id="live", priority=3, **gate, **lease)
host.api.Acquire(bytes=GiB, devices=["0", "2"], gpu_count=2, processes=2, streams=4, **lease)
host.sim("xid", 1, 119)
host.await_device(1, health="FAULTED")
host.cli("drain", 2)

by_clock = ("created_unix_ms", "expires_in_ms")
kept = ("uuid", "health", "cause", "device_health_generation", "granted_bytes", "available_bytes")
expected = {
    "records": host.records("--all"),
    "events": host.events(),
    "grants": [{k: v for k, v in grant.items() if k not in by_clock} for grant in host.grants()],
    "devices": [{key: device[key] for key in kept} for device in host.devices()],
}
host.stop()
for name in ("state.db", "generations"):
    shutil.copy(host.state / name, folder)
(folder / "expected.json").write_text(json.dumps(expected) + "\n")
host.close()
