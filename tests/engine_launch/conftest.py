import json
import os
from pathlib import Path

import pytest

from .support import is_running

LAUNCH_SERVER = "import asyncio, tests.engine_launch.fake_engine as fake; asyncio.run(fake.main())"
TORCH = """
import os
class cuda:
    def device_count():
        return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").replace(",", " ").split())
"""


class FakeMachine:
    """Four GPUs and an SGLang, as far as the launcher can tell."""

    def __init__(self, home):
        self.home = home
        self.starts_file = home / "starts"

    @property
    def starts(self):
        lines = self.starts_file.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def running(self):
        return [pid for start in self.starts for pid in start["pids"] if is_running(pid)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    files = {
        "sglang/__init__.py": "",
        "sglang/launch_server.py": LAUNCH_SERVER,
        "sglang-1.0.1.dist-info/METADATA": "Name: sglang\nVersion: 1.0.1\n",
        "torch.py": TORCH,
        "starts": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in [name for name in os.environ if name.startswith("FASTLB_") or name == "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[2]}")
    monkeypatch.setenv("FAKE_STARTS", str(tmp_path / "starts"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return FakeMachine(tmp_path)
