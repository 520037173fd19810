"""Very short runs of the benchmarks through the real router, for their answers and not their speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from perf import bench, grpc_workers, scale
from perf.rig.paths import EVERY_SCENARIO
from tests.grpc import vocabulary

pytestmark = pytest.mark.timeout(240)


def test_fastlb_gives_whole_answers_in_every_scenario(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "OPEN_STREAMS", 50)
    bench.main(["--routers", "fastlb", "--all", "--rounds", "1", "--seconds", "0.01", "--out", str(tmp_path)])
    assert "Every answer was whole." in (tmp_path / "bench.md").read_text()
    runs = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert all(runs[name]["fastlb"]["cpu_us"] > 0 for name in EVERY_SCENARIO)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_every_scale_test_gives_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(scale, "FLEET_SIZES", (2,))
    small = "--streams 50 --requests 1000 --largest 1000000 --seconds 0.01"
    scale.main([*small.split(), "--out", str(tmp_path)])
    text = (tmp_path / "scale.md").read_text()
    assert all(f"## {name}\n\n|" in text for name in scale.TESTS)


def test_grpc_workers_give_whole_answers(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(grpc_workers, "STEP_SECS", 0)
    model = vocabulary.byte_level(tmp_path)
    grpc_workers.main([str(model), "--routers=fastlb", "--rounds=1", "--seconds=0.01"])
    table = capsys.readouterr().out
    assert all(f"| {scenario.about}" in table for scenario in grpc_workers.SCENARIOS)


def test_an_unknown_scenario_is_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        bench.main(["--only", "tokens,chat_big"])
    assert "chat_big" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "package", "extra"),
    [
        ("load --help", "tqdm", "perf"),
        ("load 127.0.0.1:1 --ttft-ms 1 --plot curve.png", "matplotlib", "perf"),
        ("replay agents --plot curve.png", "matplotlib", "perf"),
        ("bench --help", "tqdm", "perf"),
        ("scale --help", "tqdm", "perf"),
        ("cores --help", "trustme", "perf"),
        ("grpc_workers --help", "grpc", "perf,grpc"),
    ],
)
def test_a_missing_extra_is_named_before_any_work(tmp_path, command, package, extra):
    (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    words = [sys.executable, "-m", *f"perf.{command}".split()]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    advice = f"This command needs {package}: run `pip install '.[{extra}]'` in fastlb's source folder\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", advice)
