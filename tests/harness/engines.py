"""What `gpuadmit run --mem 10GiB` makes of a command line that may start an engine."""

import json
import shlex

from harness.commands import refused

# What it adds for each on an idle H100.
VLLM = ["--gpu-memory-utilization", "0.1262"]
SGLANG = ["--mem-fraction-static", "0.101"]


class Launch:
    """A dry run of a line, in the host's folder."""

    def __init__(self, host, line, *words, **env):
        command = shlex.split(line)
        options = ["--json", "--dry-run", "--mem", "10GiB", *words, "--"]
        done = host.cli("run", *options, *command, env=env, cwd=host.folder)
        found = json.loads(done.stdout)
        assert "{" in line or found["command"][: len(command)] == command
        self.added, self.said = found["command"][len(command) :], done.stderr
        self.engine, self.url, self.env = found["engine"], found["ready_url"], found["environment"]
        self.is_gated = found["grant"]["gate"] != "NONE"


def refusal(host, line, *words, **env):
    options = {"mem": "10GiB", "env": env, "cwd": host.folder}
    return refused(host, "--dry-run", *words, "--", *shlex.split(line), **options)
