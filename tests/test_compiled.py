"""setup.py and `fastlb.compiled`, on a copy of the project whose hot path is two tiny modules."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = "def answer() -> int:\n    return 42\n"
CHECK = "from fastlb import compiled; from fastlb.http import one; print(compiled.is_active(), one.answer())"
COMPILED, PLAIN = "True 42", "False 42"

pytestmark = pytest.mark.timeout(180)


class Project:
    def __init__(self, folder):
        self.folder = folder

    def python(self, *arguments, **env):
        env = os.environ | {"FASTLB_COMPILED": "1"} | env
        run = subprocess.run([sys.executable, *arguments], cwd=self.folder, env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return (run.stdout + run.stderr).strip()

    def build(self, **env):
        return self.python("setup.py", "build_ext", "--inplace", **env)

    def check(self, **env):
        return self.python("-S", "-c", CHECK, **env)  # -S hides the fastlb that is installed.

    def builds(self):
        return [*self.folder.glob("fastlb/_compiled_*"), *self.folder.glob("build/lib*/fastlb/_compiled_*")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "fastlb/http").mkdir(parents=True)
    for name in ("setup.py", "fastlb/http/__init__.py"):
        shutil.copy(ROOT / name, folder / name)
    finder = (ROOT / "fastlb/compiled.py").read_text()
    (folder / "fastlb/compiled.py").write_text(re.sub(r"MODULES = {[^}]*}", 'MODULES = {"http": "one two"}', finder))
    (folder / "fastlb/__init__.py").touch()
    for name in ("one", "two"):
        (folder / f"fastlb/http/{name}.py").write_text(SOURCE)
    Project(folder).build()
    return folder


@pytest.fixture
def project(built, tmp_path):
    return Project(shutil.copytree(built, tmp_path / "project"))


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
class TestAWholeBuild:
    def test_is_active_unless_switched_off(self, project):
        assert (project.check(), project.check(FASTLB_COMPILED="0")) == (COMPILED, PLAIN)

    def test_is_not_used_after_an_edit(self, project):
        (project.folder / "fastlb/http/one.py").write_text(SOURCE.replace("42", "43"))
        assert project.check() == "False 43"

    def test_is_not_active_once_a_module_is_missing(self, project):
        [extension] = project.folder.glob("fastlb/_compiled_*/http/two.*")
        extension.unlink()
        assert project.check() == PLAIN


def test_a_failed_c_build_leaves_plain_python(project):
    assert "fastlb will run uncompiled" in project.build(CC="false")
    assert (project.check(), project.builds()) == (PLAIN, [])


def test_a_type_error_leaves_plain_python(project):
    (project.folder / "fastlb/http/one.py").write_text(SOURCE.replace("int", "str"))
    output = project.build()
    assert "Incompatible return value" in output and "fastlb will run uncompiled" in output
    assert (project.check(), project.builds()) == (PLAIN, [])
