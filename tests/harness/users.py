"""Other users. They are numbers with no account, so the machine stays as it is."""

import json
import os
import shutil
import sys

import pytest

from harness.paths import BUILD, ROOT

ALICE, BOB, CAROL = 61001, 61002, 61003

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def as_user(uid, groups=()):
    """Options for `Host.spawn` and whatever calls it."""
    return {"user": uid, "group": uid, "extra_groups": list(groups), "cwd": "/"}


# It loads everything while it is still root, as the checkout may be private.
CALLER = """
import json, os, sys, grpc
from harness.api import Api, methods
streams = {name for name, method in methods().items() if method.server_streaming}
os.setuid(int(sys.argv[1]))
api = Api(os.environ["GPUADMIT_SOCKET"])
for name, fields in json.loads(sys.argv[2]):
    try:
        answer = getattr(api, name)(**fields)
        print(json.dumps(["OK", str(next(answer) if name in streams else answer)]))
    except grpc.RpcError as error:
        print(json.dumps([error.code().name, error.details()]))
"""


def call_as(host, uid, *calls):
    """Makes each (method, fields) call as `uid`, and returns each one's [status, message]."""
    done = host.run(sys.executable, "-c", CALLER, uid, json.dumps(calls), cwd=ROOT / "tests")
    return [json.loads(line) for line in done.stdout.splitlines()]


def share_programs(host):
    """Puts the programs where every user can reach them, as the checkout may be private."""
    for folder in ("bin", "lib/gpuadmit", "share"):
        shutil.copytree(BUILD / folder, host.folder / folder)
    for path in host.folder.rglob("*"):
        path.chmod(0o755)
    host.env["PATH"] = f"{host.folder}/bin:/usr/bin:/bin"
    return host
