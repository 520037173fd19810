"""`fastlb-up` as people run it, and its GPU commands as SGLang reads them."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine_launch.cpu.install import SHIM, engine_python
from tests.support.waiting import wait_until

FASTLB_UP = Path(sys.executable).with_name("fastlb-up")
LISTENING = "0A"
# These are the loopback addresses as /proc writes them.
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
PARSE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
print(json.dumps([vars(parser.parse_args(flags)) for flags in json.load(sys.stdin)], default=str))
"""


def parsed_by_sglang(version, line):
    printed = subprocess.check_output([FASTLB_UP, "--dry-run", "--model", "M", *line.split()], text=True)
    commands = [shlex.split(command) for command in printed.splitlines() if not command.startswith("#")]
    flags = [words[words.index("sglang.launch_server") + 1 :] for words in commands]
    env = {**os.environ, "PYTHONPATH": SHIM}
    output = subprocess.check_output([engine_python(version), "-c", PARSE], input=json.dumps(flags), env=env, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(("version", "extra"), [("1.0.1", ""), ("0.5.23", "--grpc")])
def test_sglang_accepts_the_gpu_flags(version, extra):
    line = f"--gpus 20 --prefill 2 --decode 2 --plain 1 --tp 2 --dp 2 {extra} -- --mem-fraction-static 0.7"
    workers = parsed_by_sglang(version, line)
    assert [each["disaggregation_mode"] for each in workers] == ["prefill", "prefill", "decode", "decode", "null"]
    assert [each["base_gpu_id"] for each in workers] == [0, 4, 8, 12, 16]
    assert len({each[name] for each in workers for name in ("port", "disaggregation_bootstrap_port")}) == 10
    for each in workers:
        assert (each["model_path"], each["tp_size"], each["dp_size"], each["mem_fraction_static"]) == ("M", 2, 2, 0.7)
        assert each.get("smg_grpc_mode", False) == bool(extra)


def processes():
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def is_prefill_server(pid):
    words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return words[1:3] == ["-m", "sglang.launch_server"] and "prefill" in words


def listeners():
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path("/proc/net", table).read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == LISTENING}


def unroutable_connects():
    """Only loopback has a route here, so this counts every try at another address, UDP included."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    ipv6 = dict(line.split() for line in Path("/proc/net/snmp6").read_text().splitlines())
    return dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"], ipv6["Ip6OutNoRoutes"]


@pytest.fixture
def fastlb_up(tmp_path):
    before, launchers = processes(), []

    def start(*flags):
        command = [FASTLB_UP, "--log-dir", tmp_path, *flags]
        launchers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, process_group=0))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.communicate()
    wait_until(lambda: processes() <= before)  # The next test counts processes.


def test_the_demo_answers_survives_a_dead_worker_and_leaves_nothing(fastlb_up, monkeypatch):
    monkeypatch.delenv("SGLANG_DISABLED_MODEL_ARCHS")  # People's engines import every model.
    before = processes(), listeners(), unroutable_connects()
    launcher = fastlb_up("--demo")
    shown = ""
    while not shown.endswith("Try:\n"):
        line = launcher.stdout.readline()
        assert line, shown
        shown += line
    assert "load balancer" in shown.partition("?\n")[2].lower()
    curl = launcher.stdout.readline().strip() + " --silent --max-time 60"
    assert "Paris" in json.loads(subprocess.check_output(curl, shell=True))["choices"][0]["message"]["content"]

    [prefill] = [pid for pid in processes() if is_prefill_server(pid)]
    os.kill(prefill, signal.SIGKILL)
    wait_until(lambda: prefill not in processes())
    wait_until(lambda: b"Paris" in subprocess.check_output(curl, shell=True), patience=300, pause=1)

    assert len(listeners()) > 4 and {address.partition(":")[0] for address in listeners()} <= LOOPBACK
    os.killpg(launcher.pid, signal.SIGINT)  # A terminal sends Ctrl-C to the whole group.
    assert launcher.wait() == 0
    assert (processes(), listeners(), unroutable_connects()) == before


def test_sigkill_while_a_scheduler_starts_leaves_nothing(fastlb_up):
    before = processes()
    launcher = fastlb_up("--cpu", "--plain", "1")
    # The five are the launcher, the keeper, the server and two of the server's children.
    wait_until(lambda: len(processes() - before) >= 5)
    launcher.kill()
    launcher.wait()
    wait_until(lambda: processes() == before)
