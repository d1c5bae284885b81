"""The file of models, as `serve --check` reads it."""

import json
import re

import pytest

from harness import ROOT
from harness.commands import program

MODEL = '[models.a]\nmem = "8GiB"\ncommand = ["sh", "{port}"]\n'
VLLM = '[models.a]\nmem = "8GiB"\ncommand = ["vllm", "serve", "m", "--port", "{port}"%s]\n'


@pytest.fixture(autouse=True)
def engines(host):
    for name in ("vllm", "llama-server", "ollama"):
        host.env["PATH"] += f":{program(host, name).parent}"


def check(host, text, *words, **options):
    return host.cli("serve", "--check", host.write("models.toml", text), *words, **options)


def test_it_shows_each_command_as_completed_and_needs_no_daemon(host):
    done = check(host, VLLM % "" + 'sleep = true\naliases = ["b"]\nenv = {HF_TOKEN = "secret"}\n')
    assert done.stdout == (
        "a: vllm serve m --port '{port}' --host 127.0.0.1 --served-model-name a b "
        "--enable-sleep-mode\n"
    )
    assert done.stderr == ""


def test_a_script_is_left_to_its_shell_and_its_author_is_told_what_to_add(host):
    script = '"-c", "~/setup && llama-server -m $HOME/m --port {port}"'
    said = check(host, MODEL.replace('"{port}"', script)).stderr
    assert re.search("warning: .*toml:3: models.a.command: --host", said)


def test_with_a_daemon_it_warns_of_a_model_that_can_never_fit(host):
    text = MODEL + MODEL.replace("models.a", "models.b").replace("8GiB", "80GiB")
    (warning,) = json.loads(check(host.start(), text, "--json").stdout)["warnings"]
    assert re.match(r"models.b.mem: 80.0 GiB .* 76.1 GiB", warning)


def test_json_has_the_commands_as_lists(host):
    printed = host.json("serve", "--check", host.write("models.toml", MODEL))
    assert printed == {"models": [{"name": "a", "command": ["sh", "{port}"]}], "warnings": []}


def test_a_file_saved_on_windows_reads_the_same(host):
    assert check(host, "\ufeff" + MODEL.replace("\n", "\r\n")).stdout == check(host, MODEL).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "models: must have from 1 to 1000 tables"),
        ('trun = "1s"\n' + MODEL, ":1: trun: .*turn"),
        (MODEL + "pined = true", ":4: models.a.pined: .*pinned"),
        (MODEL.replace("models.", "model."), ":1: model: .*models"),
        (MODEL + 'turn = "1s"', ":4: models.a.turn: .*before the first"),
        (MODEL.replace('mem = "8GiB"\n', ""), ":1: models.a.mem"),
        (MODEL.replace('"8GiB"', "8"), ":2: models.a.mem: .*unit"),
        (MODEL.replace('["sh", "{port}"]', '"sh {port}"'), ":3: .*one entry for each word"),
        (MODEL.replace("{port}", "8001"), ":3: .*needs {port}"),
        (MODEL.replace("models.a", "models.llama-3.1"), r'needs quotes: \[models."llama-3.1"\]'),
        (MODEL.replace("models.a", 'models."a b"'), ":1: .*cannot be a model's name"),
        (MODEL + 'aliases = ["--help"]', ":4: .*cannot be a model's name"),
        (MODEL + MODEL.replace(".a", ".b") + 'aliases = ["a"]', ":7: .*a name of a already"),
        (MODEL.replace('"sh"', '"no-such"'), ":3: .*cannot run no-such"),
        (VLLM % ', "--model=~/m"', ":3: .*write the whole path"),
        (MODEL + 'env.HF_HOME = "$HOME/hf"', ":4: models.a.env.HF_HOME: .*write the whole path"),
        ('api_key_file = "~/keys"\n' + MODEL, ":1: api_key_file: .*write the whole path"),
        (MODEL.replace("{port}", "${port}"), r":3: .*without the \$"),
        (MODEL.replace("{port}", "--port {port}"), ":3: .*one entry for each word"),
        (MODEL.replace('"{port}"', '"-c", "x ${port}"'), ":3: .*needs {port}"),
        (VLLM % ', ">", "log"', ":3: .*no shell reads its >"),
        (MODEL + 'env.OLLAMA_HOST = "0.0.0.0:{port}"', ":4: .*127.0.0.1 alone"),
        (MODEL + "sleep = true", ":4: models.a.sleep: no routes are known"),
        (MODEL + 'engine = "vlm"', ":4: models.a.engine: .*vllm"),
        (MODEL + 'pinned = true\nidle_timeout = "1m"', ":5: .*would have no effect"),
        (MODEL + 'ready_path = "health"', ":4: models.a.ready_path"),
        (MODEL + 'start_timeout = "0s"', ":4: .*must be above 0"),
        (VLLM % ', "--host", "0.0.0.0"', ":3: .*127.0.0.1 alone"),
        (VLLM % ', "--tensor-parallel-size", "2"', ":3: .*gpus"),
        ('listen = "0.0.0.0:8000"\n' + MODEL, ":1: listen: .*needs api_key_file"),
        ('listen = "8000"\n' + MODEL, ":1: listen: .*is not an address and a port"),
        ('max_body = "2GiB"\n' + MODEL, ":1: max_body: must be from"),
        ('api_key_file = "none.txt"\n' + MODEL, "none.txt.*No such file"),
    ],
)
def test_a_mistake_is_named_with_its_line(host, text, message):
    assert re.search(message, check(host, text, status=2).stderr)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("# none\n", "has no key"),
        ("one\nsecret # mine\n", "keys.txt:2: a line must be one key"),
        ("secret".encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_a_bad_file_of_keys_is_named_and_not_shown(host, keys, message):
    host.write("keys.txt", keys)
    said = check(host, 'api_key_file = "keys.txt"\n' + MODEL, status=2).stderr
    assert message in said
    assert "secret" not in said


def test_the_examples_of_the_docs_are_sound(host):
    examples = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs/serve.md").read_text(), re.M | re.S)
    assert examples
    for example in examples:
        assert check(host, example).stdout
