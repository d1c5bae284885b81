"""An admin's own table of engines."""

from harness import ROOT
from harness.engines import VLLM, Launch, refusal


def test_an_admin_can_add_an_engine_and_change_a_known_one(h100):
    text = """
    [mine]
    commands = ["my-server start"]
    mib_to_leave = ["--leave"]
    port = 9000
    [vllm]
    port = 8001
    [greedy]
    commands = ["greedy"]
    """
    h100.env["GPUADMIT_ENGINES"] = str(h100.write("engines.toml", text))
    mine, vllm = Launch(h100, "nice my-server start"), Launch(h100, "vllm serve")
    assert (mine.added, mine.url) == (["--leave", "70840"], "http://127.0.0.1:9000/health")
    assert (vllm.added, vllm.url) == (VLLM, "http://127.0.0.1:8001/health")
    assert Launch(h100, "./x", "--engine", "Mine").added == mine.added
    assert "--enforce" in refusal(h100, "greedy")
    assert h100.env["GPUADMIT_ENGINES"] in h100.cli("doctor").stdout
    h100.env["GPUADMIT_ENGINES"] = str(ROOT / "config/engines.toml")
    assert Launch(h100, "vllm serve").added == VLLM


def test_a_wrong_table_of_engines_is_refused_with_its_line(h100):
    path = h100.env["GPUADMIT_ENGINES"] = str(h100.folder / "engines.toml")
    assert f"{path}: No such file" in refusal(h100, "true")
    for text, cause in {
        "[a]\ncomands = ['a']\n": ":2: a.comands: ",
        "[a]\ncommands = ['']\n": ":2: a.commands: ",
        "[a]\nport = 70000\n": ":2: a.port: ",
        "[none]\n": ":1: none: ",
        "[llama.cpp]\nport = 1\n": '["llama.cpp"]',
        "[jax]\nshare_of_total = ['--share']\n": "only variables",
        "port = 1\n": ":1: port: ",
    }.items():
        h100.write("engines.toml", text)
        assert cause in refusal(h100, "true"), text
    assert len(h100.findings("engines", level="PROBLEM", status=1)) == 1
