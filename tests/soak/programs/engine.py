"""An engine that fills its grant, has vLLM's routes for sleep, and notes each request it takes.

Like a real one, it drops what is in flight when it is stopped or put to sleep.
"""

import http.server
import json
import os
import socketserver
import sys
import time

from soak.evidence import note
from soak.programs.memory import GRANT, Memory

NAME = os.environ["NAME"]
memory = Memory(NAME)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, body):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def tokens(self, request):
        for number in range(request["tokens"]):
            time.sleep(request["seconds"] / request["tokens"])
            if not memory.blocks:
                raise ConnectionAbortedError
            yield f"data: {NAME} {request['id']} {number}\n\n".encode()

    def complete(self, request):
        note("request taken", id=request["id"], grant=GRANT, seconds=request["seconds"])
        if not request["stream"]:
            return self.answer(b"".join(self.tokens(request)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for token in self.tokens(request):
            self.send_chunk(token)
        return self.send_chunk(b"")

    def do_GET(self):
        self.answer(json.dumps({"is_sleeping": not memory.blocks}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/sleep"):
            memory.empty()
            note("engine slept", name=NAME)
        elif self.path == "/wake_up":
            memory.fill()
            note("engine woke", name=NAME)
        else:
            return self.complete(json.loads(body))
        return self.answer(b"null")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


def main():
    memory.fill()
    note("engine started", name=NAME, grant=GRANT)
    port = int(sys.argv[sys.argv.index("--port") + 1])
    Server(("127.0.0.1", port), Handler).serve_forever()
