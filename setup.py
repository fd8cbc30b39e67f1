"""Packaging. CMakeLists.txt describes the native build; this file runs it, if there is a CUDA compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
NVCC_OLDEST = (12, 8)  # The first that compiles for sm_100.
# An install goes on without the library if it cannot be built. `python setup.py build_ext` is there to build it.
LIBRARY_REQUIRED = "build_ext" in sys.argv
LIBRARY = Extension("fusedloss.selection.libfusedloss_select", sources=[], optional=not LIBRARY_REQUIRED)


def run_tool(*command: str) -> str:
    """Run a build tool and return its output. If it fails, raise with the part that says why."""
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"{command[0]} could not be run: {error.strerror}") from error
    print(result.stdout, end="")
    if result.returncode:
        # The compiler's own line, or else the indented message under CMake's heading.
        reason = re.search(r"(.*(?:error|fatal) *:.*)", result.stdout)
        reason = reason or re.search(r"CMake Error.*\n((?: .*\n|\n)+)", result.stdout)
        detail = " ".join(reason[1].split()) if reason else f"exit status {result.returncode}"
        raise CompileError(f"{command[0]} failed: {detail}")
    return result.stdout


def check_nvcc() -> None:
    release = re.search(r"release (\d+)\.(\d+)", run_tool(NVCC or "nvcc", "--version"))
    if release and (int(release[1]), int(release[2])) < NVCC_OLDEST:
        raise CompileError(f"nvcc {release[1]}.{release[2]} is too old")


class BuildWithCMake(build_ext):
    """Builds a plain shared library, which ctypes loads, where setuptools expects an extension module."""

    failure = ""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # A cache from an earlier build may name tools in an isolated environment that pip has since removed.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp]
        try:
            check_nvcc()
            run_tool(*configure, f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}")
            run_tool("cmake", "--build", self.build_temp)
        except CompileError as error:
            self.failure = str(error)
            needs = "the CUDA selection needs CMake 3.24, ninja, and nvcc 12.8 or newer on PATH or in CUDACXX"
            raise CompileError(f"{needs}: {error}") from error

    def run(self) -> None:
        # pip hides the output of an install that succeeds, so `library_problem` reads the cause from this note.
        note = Path(self.get_ext_fullpath(LIBRARY.name)).with_name("build_failure.txt")
        note.unlink(missing_ok=True)
        try:
            super().run()
        finally:
            if self.failure:
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.failure, encoding="utf-8")


class WheelForAnyPython(bdist_wheel):
    """The library ties a wheel to a platform, but to no Python version or ABI."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    # kernels/ has no __init__.py, so that it never shadows another project's top-level `kernels`.
    # In the wheel it takes the place of fusedloss/kernels/, which only points to it.
    packages=find_packages(include=["fusedloss", "fusedloss.*"]),
    package_dir={"fusedloss": "fusedloss", "fusedloss.kernels": "kernels"},
    package_data={"fusedloss": ["py.typed"], "fusedloss.kernels": ["*.json"]},
    include_package_data=False,
    ext_modules=[LIBRARY] if NVCC or LIBRARY_REQUIRED else [],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
