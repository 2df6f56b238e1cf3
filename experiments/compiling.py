"""A run's exported C as a shared library."""

import ctypes
import subprocess

import ctrl_rl


def compile_controller(run_directory):
    ctrl_rl.export(run_directory)
    command = ["cc", "-O2", "-shared", "-fPIC", "controller.c", "-lm", "-o", "controller.so"]
    subprocess.run(command, cwd=run_directory, check=True)
    return ctypes.CDLL(str(run_directory.resolve() / "controller.so"))
