"""An aarch64 Python that runs under QEMU, with Plait's source and what its tests import.

It is a folder of Debian's packages and of wheels. Nothing is installed in the system.
"""

import shlex
import shutil
import subprocess
import sys
import tomllib

from tests.checks import ROOT

HOME = ROOT / "build/arm"
PYTHON = HOME / "bin/python"
QEMU = "qemu-aarch64-static"
# What each of QEMU's processors stands for. SVE and signed pointers would only slow it down.
PROCESSORS = {
    "neon": "cortex-a72",
    "neon_dot": "neoverse-n1",
    "neon_bf16": "max,sve=off,sme=off,pauth=off",
}
_SUITE, _VERSION = "bookworm", "3.11"
# PyTorch is only the tests' oracle here. Its later builds for ARM need CUDA's libraries.
_TORCH = "torch==2.9.1"
_FOR_TESTS = "pytest>=9", "pytest-xdist", "hypothesis", "sympy", "networkx"


def missing_programs():
    programs = {QEMU: "qemu-user-static", "mmdebstrap": "mmdebstrap"}
    return [package for program, package in programs.items() if not shutil.which(program)]


def build():
    """Does nothing if the folder is up to date."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    stamp, recipe = HOME / "recipe", repr((HOME, _SUITE, _TORCH, _FOR_TESTS, needed))
    if stamp.exists() and stamp.read_text() == recipe:
        return
    shutil.rmtree(HOME, ignore_errors=True)
    PYTHON.parent.mkdir(parents=True)
    system, packages = HOME / "system", HOME / f"lib/python{_VERSION}/site-packages"
    extract = ["mmdebstrap", "--quiet", "--variant=extract", "--architectures=arm64"]
    contents = "--include=python3,libstdc++6,zlib1g"
    subprocess.run([*extract, "--mode=chrootless", contents, _SUITE, system], check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    install += [f"--target={packages}", f"--python-version={_VERSION}"]
    install += [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    subprocess.run([*install, *needed, *_FOR_TESTS], check=True)
    # pip would choose its dependencies for x86. Only its programs in `bin` would clash.
    subprocess.run([*install, "--quiet", "--no-deps", _TORCH], check=True)
    (packages / "plait.pth").write_text(f"{ROOT / 'src'}\n")
    (HOME / "pyvenv.cfg").write_text(f"home = {system / 'usr/bin'}\n")
    # Python takes this script for its own executable, so the processes that it starts are emulated.
    words = [QEMU, "-L", system, "-0", PYTHON, system / f"usr/bin/python{_VERSION}"]
    PYTHON.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    PYTHON.chmod(0o755)
    subprocess.run([PYTHON, "-m", "compileall", "-q", system / "usr/lib"], check=True)
    stamp.write_text(recipe)


def on(target):
    """The command for Python on a processor whose best target is this one."""
    return ["env", f"QEMU_CPU={PROCESSORS[target]}", PYTHON]
