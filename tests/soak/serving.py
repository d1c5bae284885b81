"""`gpuadmit serve` with more models than fit, its clients, and reloads of its file."""

import contextlib
import http.client
import itertools
import json
import signal
import sys
import time

from harness import eventually
from harness.commands import program
from harness.served import COMMANDS
from soak.evidence import note
from soak.rig import STUCK_S

# 742 GiB, where 609 can be granted.
SIZES_GIB = [40, 70, 20, 60, 36, 50, 10, 64, 30, 72, 44, 56, 24, 68, 38, 60]
NAMES = [f"model-{rank}" for rank in range(len(SIZES_GIB))]
POPULARITY = [1 / (rank + 3) for rank in range(len(NAMES))]
SETTINGS = {"turn": "1s", "host_floor": "1MiB"}


def models(revisions):
    """A model whose revision changes is stopped by the reload."""
    return {
        name: {"mem": f"{gib}GiB", "enforce": rank % 3 == 0, "priority": int(rank == 2)}
        | ({"kind": "vllm", "sleep": True} if rank % 2 else {})
        | {"env": {"REVISION": str(revisions.get(name, 0))}}
        for rank, (name, gib) in enumerate(zip(NAMES, SIZES_GIB, strict=True))
    }


def start(rig):
    for kind in COMMANDS:
        text = f"#!{sys.executable} -S\nfrom soak.programs.engine import main\nmain()\n"
        program(rig.host, kind, text)
    rig.served.start(models({}), prefix=("gpuadmit-sim", "exec"), **SETTINGS)


def unload_all(rig):
    rig.served.reload(models(dict.fromkeys(NAMES, "last")), **SETTINGS)


def reload_a_mistake(served):
    refusals = served.log().count("was not reloaded")
    served.file.write_text("a mistake")
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: served.log().count("was not reloaded") > refusals)


def reload_serve(rig, dice):
    revisions = {}

    for number in itertools.count(1):
        if not rig.goes_on(rig.pause(dice.uniform(4, 10))):
            return
        if number % 4:
            revisions[dice.choices(NAMES, POPULARITY)[0]] = number
            rig.served.reload(models(revisions), **SETTINGS)
        else:
            reload_a_mistake(rig.served)
        note("serve reloaded")


def ask(connection, request, hangs_up):
    """Notes whether every token came, and from the right model."""
    model, sent = request["model"], time.time()
    tokens = [f"data: {model} {request['id']} {number}\n\n" for number in range(request["tokens"])]
    status = None
    try:
        connection.request("POST", "/v1/chat/completions", json.dumps(request).encode())
        response = connection.getresponse()
        status = response.status
        if hangs_up and status == 200:
            response.close()
            connection.close()
            return note("client hung up")
        body = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        body = repr(error)
    if status == 200 and body == "".join(tokens):
        return note("request answered", streamed=request["stream"], waited=time.time() - sent)
    connection.close()
    return note("request failed", id=request["id"], name=model, sent=sent, status=status, body=body)


def client(rig, dice, lane):
    """Conversations of a few requests, each on a connection of its own."""
    ids = (f"{lane}-{number}" for number in itertools.count())
    while rig.goes_on():
        [model] = dice.choices(NAMES, POPULARITY)
        connection = http.client.HTTPConnection("127.0.0.1", rig.served.port, timeout=STUCK_S)
        with contextlib.closing(connection):
            for request_id in itertools.islice(ids, dice.randint(2, 20)):
                streams = dice.random() < 0.4
                request = {"model": model, "id": request_id, "stream": streams, "tokens": 8}
                request["seconds"] = dice.uniform(0.1, 1) if streams else 0.02
                ask(connection, request, hangs_up=streams and dice.random() < 0.1)
                if not rig.goes_on(dice.uniform(0, 0.05)):
                    break
