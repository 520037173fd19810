"""Compiles the hot path with mypyc. Where that fails, as without a C compiler, the same files run as Python."""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

native = runpy.run_path("fastlb/native.py")
FOLDER = native["folder"]()
PACKAGE = ".".join(FOLDER.parts)


class AllOrNothing(build_ext):
    def run(self):
        for old in Path("fastlb").glob("_native_*") if self.inplace else ():
            shutil.rmtree(old)
        for package in native["MODULES"] if self.inplace else ():
            (FOLDER / package).mkdir(parents=True)
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            self.warn(f"fastlb will run uncompiled: {error}")
            self.extensions = []
            shutil.rmtree(Path(self.build_lib, FOLDER), ignore_errors=True)


def extensions():
    from mypyc.build import mypycify

    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent", "--no-incremental"]
    found = mypycify(
        [*options, *map(str, native["SOURCES"])], group_name=f"{PACKAGE}.hot", opt_level="2", debug_level="0"
    )
    for extension in found:
        extension.extra_compile_args = [flag for flag in extension.extra_compile_args if flag != "-Werror"]
        if not extension.name.startswith(PACKAGE):
            extension.name = extension.name.replace("fastlb", PACKAGE, 1)
    return found


setup(ext_modules=extensions() if native["is_wanted"]() else [], cmdclass={"build_ext": AllOrNothing})
