"""The examples of docs/clients.md."""

import re
import sys

import pytest

from harness import BUILD, H100_UUID, H100_VISIBLE, ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
PRELUDE = f"""
import runpy, sys, types
Cuda = runpy.run_path("{ROOT}/tests/harness/torch_stand_in.py")["Cuda"]
sys.modules["torch"] = types.SimpleNamespace(cuda=Cuda({{"{H100_UUID}": {H100_VISIBLE}}}))
def serve(): print("serving")
"""


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_a_python_example_prints_what_it_says(h100, example):
    done = h100.run(sys.executable, "-W", "error", "-c", PRELUDE + example)
    promised = re.findall(r"# prints: (.*)|serve\(\)", example)
    assert done.stdout.splitlines() == [line or "serving" for line in promised] != []
    assert done.stderr == ""


def test_the_cpp_example_serves_or_says_why_not(host):
    example = BUILD / "tests/client/client-example"
    assert str(host.socket) in host.run(example, status=1).stderr
    assert host.start("h100").run(example).stdout == "serving on GPU 0\n"
