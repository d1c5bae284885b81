"""An engine for the quickstart: it allocates its grant, and answers every request alike.

Usage: toy_engine.py BYTES PORT
"""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

size, port = sys.argv[1:]
worker = subprocess.Popen(["cuda-worker", size], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
allocated = worker.stdout.readline().decode().strip() if worker.stdout else ""
if not allocated:
    sys.exit(worker.wait())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"text": f"I {allocated}"}]}).encode() + b"\n")

    do_POST = do_GET


HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
