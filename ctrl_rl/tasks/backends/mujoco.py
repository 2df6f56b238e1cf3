"""A MuJoCo task on the host, stepped by `mujoco.batch`."""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, override

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

from ctrl_rl.memory import check_memory_fits
from ctrl_rl.tasks.backends.base import StepResult
from ctrl_rl.tasks.backends.mujoco_base import STATE_FIELDS, Data, MujocoBackend
from ctrl_rl.tasks.env_batch import Array, Flags, HostBatch
from ctrl_rl.tasks.randomization import MASS_DEPENDENT_FIELDS, scale_model_fields

if TYPE_CHECKING:
    from ctrl_rl.tasks.mujoco import MujocoTask

MIN_ENVS_PER_THREAD = 2
MJDATA_BYTES = 180_000
"""The size of an MjData apart from its arrays: mostly the solver's statistics."""
WARNING_COUNT_COLUMN = 1
"""In `Batch.warning`, whose last axis holds the fields of mjWarningStat."""


class HostMujocoBackend(MujocoBackend[HostBatch]):
    """Steps float64 simulations on a pool of threads.

    Attributes:
        simulation: The simulations, with the fields of MjData and MjModel by env.
        exploring_fraction: The fraction of episodes that start in the task's exploring states.
    """

    def __init__(self, task: MujocoTask, batch: HostBatch) -> None:
        super().__init__(task, batch, contact_count_dtype=np.int32)
        model = task.model
        self.exploring_fraction = 0.0
        # A Batch does not compute cfrc_ext. That takes each env's whole MjData, as does IPC contact.
        self._force_data = mujoco.MjData(model) if "cfrc_ext" in task.fields else None
        if self._force_data is not None:
            data_bytes = self._force_data.nbuffer + MJDATA_BYTES
            check_memory_fits({"the simulator, by envs": batch.num_envs * data_bytes})
        uses_ipc = bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_IPC.value)
        thread_count = max(1, min(batch.threads, batch.num_envs // MIN_ENVS_PER_THREAD))
        is_persistent = uses_ipc or self._force_data is not None
        self.simulation = Batch(model, batch.num_envs, thread_count, persistent=is_persistent)
        arrays = {
            name: batch.make_zeros(model.nbody, 6) if name == "cfrc_ext" else self.simulation.bind(name)
            for name in (*STATE_FIELDS, "ncon", *task.fields)
        }
        self.arrays = SimpleNamespace(**arrays, command=batch.command)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self.data = Data(**{name: torch.from_numpy(array) for name, array in vars(self.arrays).items()})
        self._randomized_fields: list[str] = []

    @override
    @torch.inference_mode()
    def step(self, action: Array) -> StepResult:
        return super().step(action)

    @override
    def enable_exploring_starts(self, fraction: float) -> None:
        if self._task.exploring_starts is None:
            super().enable_exploring_starts(fraction)
        self.exploring_fraction = fraction

    @override
    def get_state(self) -> dict[str, Array]:
        return super().get_state() | {"state": self.simulation.state}  # with the actuators' delay buffers

    @override
    def restore_state(self, state: Mapping[str, Array]) -> None:
        if self.has_factors:
            self._factors[:] = state["factors"]
            self._scale_models(self.batch.select_all())
        super().restore_state(state)

    def clear_envs(self, indices: Array) -> None:
        """Reset the simulations at `indices` to the model's default state, without forward dynamics."""
        self.simulation.reset(indices, stage=mujoco.mjtStage.mjSTAGE_NONE)

    def randomize_envs(self, indices: Array) -> None:
        """Sample the mass, friction, gains and delay of the envs at `indices`.

        The number of random draws does not depend on the `vary` settings.
        """
        task = self._task
        random = self.batch.random
        ranges = self._factor_ranges
        self._factors[indices] = 1 + ranges * random.uniform(-1, 1, (len(indices), len(ranges)))
        delay_seconds = random.random(len(indices)) * task.vary.delay
        self._delays[indices] = np.round(delay_seconds / task.model.opt.timestep)
        self._scale_models(indices)

    def get_randomized_fields(self) -> dict[str, Array]:
        """Return the model fields that differ between envs, each with a leading axis over envs."""
        names = self._randomized_fields
        if self._task.vary.mass:
            names = [*names, *MASS_DEPENDENT_FIELDS]
        return {name: self.simulation.expand(name) for name in names if getattr(self._task.model, name).size}

    @override
    def _advance(self, controls: Array | None) -> None:
        if controls is None:
            self.simulation.step(nstep=self._task.frame_skip)
        else:
            self.simulation.rollout(self._task.frame_skip, controls, record=())
        if self._force_data is not None:
            for index in range(self.batch.num_envs):
                data = self.simulation.get_data(index, self._force_data)
                mujoco.mj_rnePostConstraint(self._task.model, data)
                self.arrays.cfrc_ext[index] = data.cfrc_ext

    @override
    def _count_contacts(self) -> Array:
        return self.arrays.ncon  # type: ignore[no-any-return]

    @override
    def _find_diverged(self) -> Flags | None:
        """MuJoCo checks the state as a substep begins, so the last substep's result is checked here."""
        warning_counts = self.simulation.warning[:, :, WARNING_COUNT_COLUMN]
        speeds = np.abs(self.arrays.qvel)
        if not warning_counts.any() and speeds.max() < mujoco.mjMAXVAL:
            return None
        return np.asarray(warning_counts.any(1) | ~(speeds.max(1) < mujoco.mjMAXVAL))

    @override
    @torch.inference_mode()
    def _reset_physics(self, selection: Array) -> Array:
        task = self._task
        task.initialize_envs(self, selection)
        if self._force_data is not None:
            self.arrays.cfrc_ext[selection] = 0
        if task.tracks_progress:
            self._progress[selection] = task.progress(self.data).numpy()[selection]
        self._contact_counts[selection] = self.arrays.ncon[selection]
        return task.observe(self.data).numpy()[selection]

    def _scale_models(self, indices: Array) -> None:
        task = self._task
        fields = scale_model_fields(task.model, task.vary, self._controlled_dofs, self._factors[indices])
        for name, values in fields.items():
            self.simulation.expand(name)[indices] = values
        self._randomized_fields = list(fields)
        if task.vary.mass:
            self.simulation.set_const(indices)
