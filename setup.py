"""Packaging. CMakeLists.txt describes the native build; this file runs it, if there is a CUDA compiler."""

import os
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
# An install goes on without the library if it cannot be built. `python setup.py build_ext` is there to build it.
LIBRARY_REQUIRED = "build_ext" in sys.argv
LIBRARY = Extension("fusedloss.selection.libfusedloss_select", sources=[], optional=not LIBRARY_REQUIRED)


class BuildWithCMake(build_ext):
    """Builds a plain shared library, which ctypes loads, where setuptools expects an extension module."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # A cache from an earlier build may name tools in an isolated environment that pip has since removed.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp]
        try:
            subprocess.run([*configure, f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}"], check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            needs = "the CUDA selection needs CMake 3.24, ninja, and nvcc 12.8 or newer on PATH or in CUDACXX"
            raise CompileError(f"{needs}: {error}") from error


class WheelForAnyPython(bdist_wheel):
    """The library ties a wheel to a platform, but to no Python version or ABI."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    # kernels/ has no __init__.py, so that it never shadows another project's top-level `kernels`.
    packages=[*find_packages(include=["fusedloss", "fusedloss.*"]), "fusedloss.kernels"],
    package_dir={"fusedloss": "fusedloss", "fusedloss.kernels": "kernels"},
    package_data={"fusedloss": ["py.typed"], "fusedloss.kernels": ["*.json"]},
    include_package_data=False,
    ext_modules=[LIBRARY] if NVCC or LIBRARY_REQUIRED else [],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
