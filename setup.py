"""Compiles the hot path with mypyc. Where that fails, as without a C compiler, the same files run as Python."""

import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

compiled = runpy.run_path("fastlb/compiled.py")
FOLDER = compiled["folder"]()
PACKAGE = ".".join(FOLDER.parts)
# With these, one compiled function calls or inlines another directly, and not by way of the dynamic linker's tables.
FLAGS = ["-fvisibility=hidden", "-fno-plt"]


class AllOrNothing(build_ext):
    """Leaves either a whole build of the present source, or no build at all."""

    def run(self):
        # mypyc runs here, and not before setup(), because pip runs this file three times for one install.
        self.remove_builds()
        try:
            self.distribution.ext_modules = extensions()
            self.compile_extensions()
        except (Exception, SystemExit) as error:  # mypyc prints a type error and exits.
            self.warn(f"fastlb will run uncompiled, because the build failed: {error!r}")
            self.remove_builds()
        self.extensions = []

    def compile_extensions(self):
        for package in compiled["MODULES"] if self.inplace else ():
            (FOLDER / package).mkdir(parents=True, exist_ok=True)
        # This command has already read the list of extensions, so a new one builds them.
        command = build_ext(
            self.distribution, inplace=self.inplace, build_lib=self.build_lib, build_temp=self.build_temp
        )
        command.ensure_finalized()
        command.run()

    def remove_builds(self):
        for root in (self.build_lib, ".") if self.inplace else (self.build_lib,):
            for folder in Path(root).glob("fastlb/_compiled_*"):
                shutil.rmtree(folder)


def extensions():
    from mypyc.build import mypycify

    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent", "--no-incremental"]
    found = mypycify(
        [*options, *map(str, compiled["SOURCES"])], group_name=f"{PACKAGE}.hot", opt_level="3", debug_level="0"
    )
    for extension in found:
        extension.extra_compile_args = [flag for flag in extension.extra_compile_args if flag != "-Werror"] + FLAGS
        if not extension.name.startswith(PACKAGE):
            extension.name = extension.name.replace("fastlb", PACKAGE, 1)
    return found


# The placeholder makes setuptools run build_ext, which replaces it with the real extensions.
placeholder = Extension(f"{PACKAGE}.hot", sources=[])
setup(ext_modules=[placeholder] if compiled["is_wanted"]() else [], cmdclass={"build_ext": AllOrNothing})
