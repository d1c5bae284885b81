"""Config, class and machine files as people write them, and what a wrong one is told."""

import re

import pytest

from harness import H100_GRANTABLE, H100_UUID, ROOT, GiB, gpu, machine
from harness.commands import names

CONFIG = f"""\
[daemon]
class_dir = "classes"
[defaults]
fraction = 1.0
backend_reserve = "1GiB"
[[device]]
match = "{H100_UUID}"
class = "mine"
partition = "40GiB"
"""
CLASS = """\
[memory]
driver_fixed_bytes = 2147483648
driver_budget_per_mille = 20
unified = false
util_ceiling = 1.0
"""
# 40 GiB less the headroom is the limit. The reserve and the class's terms come off that.
LIMIT = 40 * GiB - 500 * 2**20
GRANTABLE = LIMIT - GiB - (2 * GiB + LIMIT // 1000 * 20)

HABITS = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "comments": lambda text: "# größe [a] = 'b\n" + text.replace("\n", " # 0,85 {\n\n"),
    "tabs": lambda text: text.replace(" = ", "\t=\t").replace("\n", " \n\t"),
    "single quotes": lambda text: text.replace('"', "'"),
    "underscores": lambda text: text.replace('"1GiB"', "1_073_741_824").replace("2147", "2_147_"),
    "integer for a float": lambda text: text.replace("1.0", "1"),
    "upper case": lambda text: text.replace("GiB", " GIB").replace(H100_UUID, H100_UUID.upper()),
    "lower case": lambda text: text.replace("GiB", "g").replace("GPU-", "gpu-"),
    "dotted keys": lambda text: re.sub(
        r"(?m)^\[(\w+)\]\n((?:\w.*\n)+)",
        lambda table: "".join(f"{table[1]}.{line}\n" for line in table[2].splitlines()),
        text,
    ),
    "inline tables": lambda text: re.sub(
        r"(?m)^\[(\w+)\]\n((?:\w.*\n)+)",
        lambda table: f"{table[1]} = {{ {', '.join(table[2].splitlines())} }}\n",
        text,
    ),
}


def complaint(host):
    """The one line with which the daemon refuses to start. --check-config must agree."""
    done = host.run(*host.daemon_command(), status=1)
    [line] = [line for line in done.stderr.splitlines() if " info: " not in line]
    assert host.run(*host.daemon_command("--check-config"), status=1).stderr == line + "\n"
    assert not host.socket.exists()
    return line.removeprefix("gpuadmitd: ")


def test_every_way_of_writing_the_files_gives_the_same_record(host):
    records = {}
    for name, habit in HABITS.items():
        assert name == "clean" or habit(CONFIG + CLASS) != CONFIG + CLASS
        host.write("config.toml", habit(CONFIG))
        host.write("classes/mine/HARDWARE.toml", habit(CLASS))
        host.state = host.folder / name
        [records[name]] = host.start().records()
        host.stop()
    assert records["clean"]["resource_profile"]["grantable_bytes"] == GRANTABLE
    assert records == dict.fromkeys(HABITS, records["clean"])


def test_the_values_shown_in_the_default_config_are_the_defaults(host):
    shipped = (ROOT / "config/config.toml").read_text()
    host.write("config.toml", shipped)
    [as_shipped] = host.start().records()
    host.stop()

    without_examples = re.sub(r"(?m)^# For example.*\n(#.*\n)+", "", shipped)
    spelled_out, count = re.subn(r"(?m)^# (?!class_dir)(\w+ = )", r"\1", without_examples)
    assert count >= 25
    host.write("config.toml", spelled_out)
    host.state = host.folder / "second"
    assert host.start().records() == [as_shipped]
    assert as_shipped["resource_profile"]["grantable_bytes"] == H100_GRANTABLE


BAD_CONFIGS = [
    ("[default]", "default", '"defaults"'),
    ("[defaults]\nhedroom = 1", "defaults.hedroom", '"headroom"'),
    ("[limits]\nwaiter = 1", "limits.waiter", '"waiters"'),
    ('limit = "8GiB"', "limit", "belongs under [defaults]"),
    ('[daemon]\nlisten = "localhost:9402"', "daemon.listen", "belongs under [metrics]"),
    ("[defaults]\nlimit = 0", "defaults.limit", "must be above 0"),
    ("[defaults]\nlimit = -1", "defaults.limit", "must be at least 0"),
    ("[defaults]\nlimit = 64", "defaults.limit", '"64GiB"'),
    ("[defaults]\nheadroom = 500", "defaults.headroom", '"500MiB"'),
    ('[defaults]\npartition = "40960"', "defaults.partition", '"40960MiB"'),
    ("[defaults]\nlimit = 64GiB", "limit", "needs quotes"),
    ('[defaults]\nlimit = "99999999999TiB"', "defaults.limit", "large"),
    ('[defaults]\nlimit = "80GiB"', "limit", "84167578091"),
    ('[defaults]\npartition = "1TiB"', "partition", "85017755648"),
    ("[defaults]\nheadroom = 99999999999999999999", "headroom", "64 bits"),
    ("[defaults]\nfraction = 0", "defaults.fraction", "above 0 and at most 1"),
    ("[defaults]\nfraction = nan", "defaults.fraction", "above 0 and at most 1"),
    ("[defaults]\nfraction = 85", "defaults.fraction", "85% is 0.85"),
    ("[defaults]\nfraction = 0,85", "fraction", "has a comma"),
    ('[defaults]\nlimit = "8GiB"\nfraction = 0.5', "defaults.fraction", "has no effect"),
    ('[defaults]\nlimit = "8GiB"\nbackend_reserve = "9GiB"', "backend_reserve", "above the limit"),
    ('[defaults]\nbackend_reserve = "90GiB"', "backend_reserve", "is too large"),
    ("[defaults]\nmax_active_attempts = 0", "defaults.max_active_attempts", "at least 1"),
    ("[defaults]\nlane_count = 8", "defaults.lane_count", "at least max_active_attempts (64)"),
    ('[defaults]\nclass = "hoper"', "defaults.class", '"hopper"'),
    ('[defaults]\nenabled = "no"', "defaults.enabled", "true or false"),
    ("[device]", "device", "[[device]]"),
    ("[[device]]", "device.match", "is required"),
    ('[[device]]\nmatch = "0"', "device.match", "ordinals shift"),
    ('[[device]]\nmatch = "GPU-6f"\n[[device]]\nmatch = "1b:00.0"', "device.match", ":2 too"),
    ('[daemon]\nsample_interval = "1ms"', "daemon.sample_interval", "from 10ms to 1h"),
    ('[daemon]\nlog_level = "loud"', "daemon.log_level", '"debug"'),
    ('[daemon]\nclass_dir = "nowhere"', "daemon.class_dir", "No such file"),
    ("[access]\ndefault_quota = 40", "access.default_quota", '"40GiB"'),
    ("[health]\nfatal_xids = [-1]", "health.fatal_xids", "whole numbers"),
    ("[health]\nfatal_xids = [13]\napplication_xids = [13]", "application_xids", "fatal_xids too"),
    ("[limits]\ngrants = 0", "limits.grants", "at least 1"),
]


@pytest.mark.parametrize(("text", "key", "cause"), BAD_CONFIGS, ids=[row[0] for row in BAD_CONFIGS])
def test_a_bad_config_gets_one_message_with_file_line_key_and_cause(host, text, key, cause):
    host.write("config.toml", text)
    message = complaint(host)
    assert message.startswith(f"{host.config}:{len(text.splitlines())}: ")
    assert f"{key}: " in message
    assert cause in message


@pytest.mark.parametrize("line", ['quotas = { deleted = "1GiB" }', 'admin_group = "deleted"'])
def test_a_user_or_group_that_does_not_exist_is_a_warning(host, line):
    host.start("h100", f"[access]\n{line}")
    (warning,) = host.json("status")["warnings"]
    assert warning.startswith(f"{host.config}:4: access.")
    assert '"deleted"' in warning
    assert warning in host.log()
    assert f"warning: {warning}" in host.run(*host.daemon_command("--check-config")).stdout
    assert host.grant("2GiB")


@pytest.mark.parametrize(
    "address", ["gpu-host:9402", ":9402", "::1:9402", "9402", "127.0.0.1:0", "127.0.0.1:1,2"]
)
def test_metrics_need_an_ip_address_and_a_port(host, address):
    host.write("config.toml", f'[metrics]\nlisten = "{address}"')
    message = host.run(*host.daemon_command("--check-config"), status=1).stderr
    assert names(message, f"{host.config}:2: metrics.listen: ", "IP address")


@pytest.mark.parametrize("name", ["config.toml", "classes/mine/HARDWARE.toml", "machine.toml"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (2**20 + 1), "is larger than 1.0 MiB"),
        ("a = " + "[" * 100_000, "nested more than 32 deep"),
        ("a." * 100_000 + "a = 1", "nested more than 32 deep"),
    ],
    ids=["size", "arrays", "keys"],
)
def test_a_file_past_the_limits_is_refused(host, name, text, cause):
    host.configure(machine(gpu()), 'class_dir = "classes"')
    host.write("classes/mine/HARDWARE.toml", CLASS)
    path = host.write(name, text)
    message = complaint(host)
    assert str(path) in message
    assert cause in message


BAD_CLASSES = [
    (CLASS.replace("unified", "unifed"), 4, '"unified"'),
    (CLASS.replace("unified = false\n", ""), 1, "unified: is required"),
    (CLASS.replace("= 20", "= 1001"), 3, "at most 1000"),
    (CLASS.replace("= 2147", "= -2147"), 2, "at least 0"),
    (CLASS.replace("1.0", "0"), 5, "above 0 and at most 1"),
    (CLASS.replace("1.0", "nan"), 5, "above 0 and at most 1"),
    ('[hardware]\ninherits = "nobody"', 2, 'there is no class "nobody"'),
    ('[hardware]\ninherits = "mine"', 2, "inheritance cycle: mine -> mine"),
]


@pytest.mark.parametrize(("text", "line", "cause"), BAD_CLASSES, ids=[c[2] for c in BAD_CLASSES])
def test_a_bad_class_is_named_with_its_line(host, text, line, cause):
    host.configure(config='class_dir = "classes"')
    path = host.write("classes/mine/HARDWARE.toml", text)
    message = complaint(host)
    assert message.startswith(f"{path}:{line}: ")
    assert cause in message


def test_a_cycle_through_several_classes_is_spelled_out(host):
    host.configure(config='class_dir = "classes"')
    for child, parent in ("ab", "bc", "ca"):
        host.write(f"classes/{child}/HARDWARE.toml", f'[hardware]\ninherits = "{parent}"')
    assert "a -> b -> c -> a" in complaint(host)


@pytest.mark.parametrize("name", ["mine/hardware.toml", "HARDWARE.toml"])
def test_a_class_file_in_the_wrong_place_is_not_passed_over_in_silence(host, name):
    host.configure(config='class_dir = "classes"')
    path = host.write(f"classes/{name}", CLASS)
    assert names(complaint(host), path, "CLASS/HARDWARE.toml")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sm_cuont": 1}, 'gpu.sm_cuont: unknown key; the nearest known key is "sm_count"'),
        ({"cuda_total": 0}, "gpu.cuda_total: must be above 0"),
        ({"cuda_total": None}, "gpu.cuda_total: is required"),
        ({"uuid": "GPU-1"}, "gpu.uuid: must be GPU- and a UUID"),
    ],
)
def test_a_bad_machine_is_named_with_its_line(host, keys, cause):
    host.configure(machine(gpu(**keys)))
    assert re.match(rf"{host.machine}:\d+: {re.escape(cause)}", complaint(host))


def test_check_config_reports_each_gpu_and_leaves_a_running_daemon_alone(h100):
    h100.gpu_process("2GiB")
    h100.configure("workstation", '[[device]]\nmatch = "GPU-0000"')
    lines = h100.run(*h100.daemon_command("--check-config")).stdout.splitlines()
    assert lines[2].startswith("GPU 2, Tesla T4: class discrete, ")
    assert "14205063792" in lines[2]
    assert lines[3].endswith('"GPU-0000" matches no GPU')
    h100.await_device(uuid=H100_UUID, foreign_bytes=2 * GiB)
