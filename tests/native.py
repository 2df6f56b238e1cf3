"""An exported controller, compiled and called as a `Controller` is."""

import ctypes
import subprocess

import numpy as np

import ctrl_rl


class CompiledController:
    def __init__(self, run, directory, *flags):
        self.interface = ctrl_rl.Controller.load(run).interface
        self.directory = directory
        ctrl_rl.export(run, out=directory, force=True)
        strict_flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", *flags]
        subprocess.run(["cc", *strict_flags, "-fPIC", "-c", "controller.c"], cwd=directory, check=True)
        subprocess.run(
            ["cc", "-shared", "controller.o", "-o", "controller.so", "-lm"], cwd=directory, check=True
        )
        self.library = ctypes.CDLL(str(directory / "controller.so"))
        state_size = max(1, self.interface.state_size) + self.interface.command_size
        self.state = np.full(state_size, np.nan, np.float32)
        self.reset()

    def reset(self):
        self.library.controller_reset(self.state.ctypes)

    def step(self, observation):
        row = np.array(observation, np.float32)
        action = np.full(self.interface.action_size, 7, np.float32)
        return self.library.controller_step(self.state.ctypes, row.ctypes, action.ctypes), action

    def __call__(self, observation):
        status, action = self.step(observation)
        assert status == 0
        return action

    def observe(self, *arrays):
        arrays = [None if array is None else np.array(array, np.float64) for array in arrays]
        observation = np.zeros(self.interface.observation_size, np.float32)
        pointers = [None if array is None else array.ctypes for array in arrays]
        if self.library.controller_observe(*pointers, observation.ctypes):
            raise ValueError("controller_observe refused its input")
        return observation
