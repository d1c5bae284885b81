"""A stand-in engine for `gpuadmit serve`, which uses its grant on the simulated GPU.

Called vllm or sglang, it has their routes for sleep, and needs what they need for those. It notes
what happens to it in the file `journal`, and has each fault for which there is a file NAME.FAULT.
A request's headers say how it is answered.
"""

import hashlib
import http.server
import json
import os
import select
import signal
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

KIND, NAME = Path(sys.argv[0]).name, os.environ["NAME"]
FOLDER = Path(os.environ["FOLDER"])
GPU = os.environ["GPUADMIT_DEVICES"].split(",")[0]
AWAKE, ASLEEP = int(os.environ["GPUADMIT_MIB"]) << 20, int(os.environ.get("KEEPS", 1500 << 20))


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def note(event):
    with (FOLDER / "journal").open("a") as journal:
        journal.write(f"{NAME} {event}\n")


def has(fault):
    return (FOLDER / f"{NAME}.{fault}").exists()


def pause_while(fault):
    while has(fault):
        time.sleep(0.01)


class Memory:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.user = subprocess.Popen(["gpuadmit-sim", "use", GPU, f"{AWAKE}B"], **pipes)
        self.check()
        self.is_asleep = False

    def check(self):
        if not self.user.stdout.readline().startswith("ok"):
            note("found no memory")
            os._exit(1)

    def set(self, size):
        self.user.stdin.write(f"{size}B\n")
        self.check()

    def sleep(self, frees):
        pause_while("slow_sleep")
        self.set(ASLEEP if frees and not has("keeps_all") else AWAKE)
        note("slept")
        self.is_asleep = True

    def wake(self):
        grants = json.loads(subprocess.check_output(["gpuadmit", "grants", "--json"]))["grants"]
        [size] = [grant["bytes"] for grant in grants if grant["label"] == NAME]
        note("woke" if size >= AWAKE else "woke without its grant")
        self.set(AWAKE)
        self.is_asleep = False


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, value):
        body = json.dumps(value).encode()
        head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nX-Engine: {NAME}\r\n\r\n"
        self.wfile.write(head.encode() + (b"" if self.command == "HEAD" else body))

    def is_held_to_the_end(self):
        """Waits for the file that the header Hold names, or until the caller has gone."""
        while (name := self.headers["Hold"]) and not (FOLDER / name).exists():
            pause = float(self.headers.get("Poll", 0.01))
            if select.select([self.connection], [], [], pause)[0]:
                note("was cancelled")
                self.close_connection = True
                return False
        return True

    def change(self, route):
        has_dev_routes = KIND == "vllm" and os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
        sleep, wake = ("/sleep?level=1", "/wake_up") if has_dev_routes else (None, None)
        frees = "--enable-sleep-mode" in sys.argv
        if KIND == "sglang":
            sleep, wake = "/release_memory_occupation", "/resume_memory_occupation"
            frees = {"--enable-memory-saver", "--enable-weights-cpu-backup"} <= set(sys.argv)
        if (route == sleep and has("fails_sleep")) or (route == wake and has("fails_wake")):
            self.answer(500, "CUDA error")
        elif route in (sleep, wake) and self.command == "POST":
            work = threading.Thread(
                target=memory.wake if route == wake else lambda: memory.sleep(frees)
            )
            work.start()
            # Some versions of vLLM answer before they have finished.
            if KIND == "sglang":
                work.join()
            self.answer(200, None)
        elif route == "/is_sleeping" and has_dev_routes:
            self.answer(200, {"is_sleeping": memory.is_asleep})
        else:
            return False
        return True

    def echo_frames(self):
        self.wfile.write(b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: yes\r\n\r\nhello")
        while data := self.rfile.read1(1 << 16):
            self.wfile.write(data)
        note("saw the socket close")
        self.close_connection = True

    def stream(self):
        def send(data):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        send(b"data: first\n")
        if self.is_held_to_the_end():
            if self.headers["Crash"]:
                os._exit(9)
            for _ in range(int(self.headers["Stream"])):
                send(bytes(1 << 20))
            send(b"data: last\n")
            send(b"")
            note("has streamed")

    def work(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/health":
            return self.answer(503 if has("unready") else 200, {})
        if self.change(self.path):
            return None
        if memory.is_asleep:
            note("was asked in its sleep")
        if self.headers["Hold"]:
            note("holds")
        if self.headers["Upgrade"]:
            return self.echo_frames()
        if self.headers["Stream"]:
            return self.stream()
        if self.headers["Crash"]:
            print("CUDA error: an illegal memory access", flush=True)
            os._exit(9)
        if self.headers["Raw"]:
            self.close_connection = True
            return self.wfile.write(bytes.fromhex(self.headers["Raw"]))
        time.sleep(float(self.headers.get("Takes", 0)))
        seen = {"method": self.command, "path": self.path, "headers": dict(self.headers)}
        seen |= {"body": hashlib.sha256(body).hexdigest(), "model": NAME, "pid": os.getpid()}
        seen |= {"gpu": GPU, "argv": sys.argv[1:], "preload": os.environ.get("LD_PRELOAD")}
        return self.is_held_to_the_end() and self.answer(int(self.headers.get("Status", 200)), seen)

    do_GET = do_HEAD = do_POST = do_DELETE = work


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 4096

    def handle_error(self, *_):
        pass


def stop(*_):
    note("stopped")
    os._exit(0)


signal.signal(signal.SIGTERM, signal.SIG_IGN if has("ignores_sigterm") else stop)
note("started")
if has("fails_start"):
    sys.exit("loading weights\rerror: no such file \x1b[31mweights.bin")
memory = Memory()
pause_while("slow_start")
Server((flag("--host", "127.0.0.1"), int(flag("--port"))), Handler).serve_forever()
