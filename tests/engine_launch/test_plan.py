import shlex
import socket
import subprocess
from contextlib import closing
from itertools import count

import pytest

from engine_launch import LaunchArgs, LaunchError
from engine_launch.cli import main
from engine_launch.cpu.install import engine_python
from engine_launch.machine import Machine
from engine_launch.plan import plan
from engine_launch.ports import Ports


def specs(gpus, host="127.0.0.1", **options):
    return plan(LaunchArgs(**options), Machine("python", gpus), host, count(31000, 10))


def value(words, flag):
    return words[words.index(flag) + 1]


def dry_run(capsys, line):
    assert main(["--dry-run", *shlex.split(line)]) == 0
    return [shlex.split(command) for command in capsys.readouterr().out.splitlines() if not command.startswith("#")]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [1, 1, 0]),
        ({"prefill": 3}, [3, 1, 0]),
        ({"plain": 2}, [0, 0, 2]),
        ({"plain": 1, "decode": 2}, [1, 2, 1]),
        ({"join": "router"}, [1, 1, 0]),
        ({"join": "router", "decode": 4}, [0, 4, 0]),
    ],
)
def test_counts_that_are_left_out(options, counts):
    assert list(LaunchArgs(**options).counts.values()) == counts


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"tp": 2}, 2),
        ({"tp": 2, "dp": 2}, 4),
        ({"tp": 2, "engine_flags": ["--pp-size=2"]}, 4),
        ({"tp": 4, "dp": 4, "engine_flags": ["--enable-dp-attention"]}, 4),
        ({"tp": 4, "engine_flags": ["--attn-dp-size", "2"]}, 4),
    ],
)
def test_each_worker_gets_gpus_and_ports_of_its_own(options, width):
    workers = specs(4 * width, prefill=2, decode=2, **options)
    assert [int(value(spec.command, "--base-gpu-id")) for spec in workers] == [0, width, 2 * width, 3 * width]
    ports = {value(spec.command, flag) for spec in workers for flag in ("--port", "--disaggregation-bootstrap-port")}
    assert len(ports) == 8
    with pytest.raises(LaunchError, match=f"needs {4 * width} GPUs"):
        specs(4 * width - 1, prefill=2, decode=2, **options)


@pytest.mark.parametrize("gpus", [0, 2])
def test_every_engine_is_told_its_address_so_that_it_probes_for_none(gpus):
    assert [spec.env["SGLANG_HOST_IP"] for spec in specs(gpus)] == ["127.0.0.1"] * 2


def test_ipv6_workers():
    assert specs(1, "::1", plain=1)[0].url == "http://[::1]:31000"


def test_a_printed_command_passes_odd_text_through_a_shell():
    model = "/models/it's $(here) `too`"
    [spec] = plan(LaunchArgs(plain=1, model=model), Machine("echo", 1), "127.0.0.1", count(31000))
    assert f"--model-path {model} --host" in subprocess.check_output(spec.shell(), shell=True, text=True)


def test_ports_in_use_or_promised_by_another_launcher_are_skipped():
    with socket.create_server(("127.0.0.1", 0)) as taken, closing(Ports()) as one, closing(Ports()) as other:
        first = taken.getsockname()[1] - 2
        ours, theirs = (next(ports.claim("127.0.0.1", first)) for ports in (one, other))
    assert first < ours < theirs


def test_dry_run_finds_gpus_and_starts_nothing(machine, capsys):
    commands = dry_run(capsys, "--model M --tp 2 -- --mem-fraction-static 0.7")
    assert [value(words, "--disaggregation-mode") for words in commands] == ["prefill", "decode"]
    assert [value(words, "--base-gpu-id") for words in commands] == ["0", "2"]
    assert all(words[-2:] == ["--mem-fraction-static", "0.7"] for words in commands)
    assert not machine.starts


def test_cuda_visible_devices_limits_the_plan(machine, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 3")
    assert main(["--dry-run", "--tp", "2"]) == main(["--dry-run", "--gpus", "3"]) == 1
    errors = capsys.readouterr().err
    assert "needs 4 GPUs (2 workers with 2 each) and 2 can be used" in errors
    assert "--gpus 3 is more than CUDA_VISIBLE_DEVICES" in errors


@pytest.mark.parametrize(
    ("line", "version"),
    [("--cpu", "1.0.1"), ("--demo", "1.0.1"), ("--cpu --grpc", "0.5.23"), ("--cpu --engine-version 0.5.23", "0.5.23")],
)
def test_the_cpu_has_an_environment_per_version(machine, capsys, line, version):
    for words in dry_run(capsys, line):
        assert str(engine_python(version)) in words
        assert value(words, "--device") == "cpu"
        assert ("--smg-grpc-mode" in words) == ("--grpc" in line)


def test_with_no_gpu_it_runs_on_the_cpu(machine, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [value(words, "--device") for words in dry_run(capsys, "--plain 1")] == ["cpu"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--prefill -1", "--prefill must be at least 0"),
        ("--prefill 0 --decode 0", "no worker"),
        ("--prefill 0 --decode 2", "need each other"),
        ("--cpu --tp 2", "need GPUs"),
        ("--cpu --grpc --engine-version 1.0.1", "no longer has the gRPC"),
        ("--grpc", "no longer has the gRPC"),
        ("--engine-version 0.5.23", "is for the CPU"),
        ("--cpu --python python3", "is for GPUs"),
        ("--worker-host 0.0.0.0", "cannot be 0.0.0.0"),
        ("--worker-port 65535", "not enough free ports"),
        ("--python /nowhere/python", "/nowhere/python"),
        ("--queue-size -5", "--queue-size must be"),
        ("-- --tp-size=2", "use --tp before the --"),
        ("-- --pp-size two", "--pp-size"),
    ],
)
def test_refusals_name_the_cause(machine, capsys, line, message):
    assert main(["--port", "0", "--prometheus-port", "0", *shlex.split(line)]) == 1
    assert message in capsys.readouterr().err
    assert not machine.starts


@pytest.mark.parametrize(
    ("line", "message"),
    [("--dtype half", "flags go after --"), ("--join 127.0.0.1:9 --policy random", "--join starts no router")],
)
def test_a_flag_that_would_do_nothing_is_refused(capsys, line, message):
    with pytest.raises(SystemExit):
        main(shlex.split(line))
    assert message in capsys.readouterr().err


def test_the_rust_front_end_is_refused_by_name(machine, capsys, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    assert main(["--dry-run"]) == 1
    assert "SGLANG_RUST_SERVER" in capsys.readouterr().err
    assert main(["--dry-run", "--plain", "1"]) == 0
