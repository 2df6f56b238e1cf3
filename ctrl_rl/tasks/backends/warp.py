"""A MuJoCo task on MuJoCo Warp. Its observation and reward read Warp's arrays in place, as torch tensors."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, override

import mujoco
import mujoco_warp
import numpy as np
import torch
import warp
from mujoco_warp import OverflowType
from torch import Tensor

from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.tasks.backends.mujoco import HostMujocoBackend
from ctrl_rl.tasks.backends.mujoco_base import STATE_FIELDS, Data, MujocoBackend
from ctrl_rl.tasks.env_batch import Array, DeviceBatch

if TYPE_CHECKING:
    from ctrl_rl.tasks.mujoco import MujocoTask

POOL_ROWS_PER_ENV = 8
MIN_POOL_ROWS = 4096
MAX_POOL_ROWS = 65_536
POOL_CHUNK_ROWS = 256
MAX_CONTACTS = 48
MAX_CONSTRAINTS = 192
"""The default capacities per env. A humanoid that lies on the floor needs the most."""
CONTACTS_PER_GEOM = 4
CONSTRAINTS_PER_DOF = 16
INITIAL_CAPACITY_FACTOR = 2
"""Each capacity is at least this many times what any initial state needs."""
ITERATION_LIMIT_FLAGS = int(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS)
"""The solver stopped at the model's iteration limit, as MuJoCo's own does. No data was dropped."""
DIVERGENCE_FLAG = int(OverflowType.BADQACC)


class WarpBackend(MujocoBackend[DeviceBatch]):
    """Steps float32 simulations on a device.

    The host backend prepares a pool of initial states once, each with its randomized model and delay, so that
    a reset is a masked copy of random rows.

    Raises:
        InputError: Warp lacks a feature of the model, or a field that the task reads.
    """

    def __init__(self, task: MujocoTask, batch: DeviceBatch) -> None:
        super().__init__(task, batch, contact_count_dtype=torch.float32)
        self._integration_fields = _list_integration_fields(task.model)
        pool, host = self._sample_pool(exploring_fraction=0.0)
        model_fields = list(host.get_randomized_fields())
        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        warp.init()
        with self._use_torch_stream():
            model = _adapt_model(task.model)
            self.warp_model = _put_model(model, dict.fromkeys(model_fields, batch.num_envs))
            capacities = _choose_capacities(task.model, pool["contacts"].max(), pool["constraints"].max())
            self.warp_data = mujoco_warp.make_data(model, nworld=batch.num_envs, **capacities)
            self._controls = warp.zeros((task.frame_skip, batch.num_envs, task.model.nu), dtype=float)
        if missing := [name for name in task.fields if not hasattr(self.warp_data, name)]:
            raise InputError(
                f"MuJoCo Warp has no field {missing[0]}, which the task reads. Use simulator host."
            )
        names = (
            *STATE_FIELDS,
            *self._integration_fields,
            "qacc_warmstart",
            "overflow",
            "nacon",
            *task.fields,
        )
        tensors = {name: warp.to_torch(getattr(self.warp_data, name)) for name in names}
        self.data = Data(**tensors, command=batch.command)
        self.arrays = self.data
        self._control_tensor = warp.to_torch(self._controls).transpose(0, 1)
        self._contact_envs = warp.to_torch(self.warp_data.contact.worldid)
        self._contact_slots = torch.arange(len(self._contact_envs), device=batch.device)
        self._pooled_tensors = (
            {name: tensors[name] for name in self._integration_fields}
            | self.get_episode_arrays()
            | {name: warp.to_torch(getattr(self.warp_model, name)) for name in model_fields}
        )
        self._store_pool(pool)
        self._graph = self._capture_graph() if batch.device.type == "cuda" else None

    @override
    def enable_exploring_starts(self, fraction: float) -> None:
        self._store_pool(self._sample_pool(fraction)[0])

    @override
    def get_state(self) -> dict[str, Tensor]:
        return super().get_state() | self._pooled_tensors | {"qacc_warmstart": self.data.qacc_warmstart}

    @override
    def check_faults(self) -> None:
        flags = int(np.bitwise_or.reduce(self.data.overflow.numpy(force=True)))
        if overflows := flags & ~(ITERATION_LIMIT_FLAGS | DIVERGENCE_FLAG):
            raise TrainingError(
                f"A buffer of MuJoCo Warp overflowed ({OverflowType(overflows).name}), so it dropped "
                "contacts or constraints. Use simulator host."
            )

    @override
    def _advance(self, controls: Tensor | None) -> None:
        if controls is not None:
            self._control_tensor.copy_(controls)
        with self._use_torch_stream():
            if self._graph is None:
                self._launch_kernels()
            else:
                warp.capture_launch(self._graph)

    @override
    def _count_contacts(self) -> Tensor:
        is_used = self._contact_slots < self.data.nacon
        # Unused slots add zero, spread over the envs: atomic additions to one address would be serialized.
        envs = self._contact_envs.where(is_used, self._contact_slots % self.batch.num_envs)
        return torch.zeros_like(self._contact_counts).index_add_(0, envs, is_used.float())

    @override
    def _find_diverged(self) -> Tensor:
        data = self.data
        is_finite: Tensor = data.qvel.abs().amax(1) < mujoco.mjMAXVAL
        is_finite &= data.overflow & DIVERGENCE_FLAG == 0
        data.overflow.bitwise_and_(~DIVERGENCE_FLAG)
        return ~is_finite

    @override
    def _reset_physics(self, selection: Tensor) -> Tensor:
        batch = self.batch
        rows = torch.randint(len(self._pool), selection.shape, generator=batch.generator, device=batch.device)
        *columns, observation = self._pool[rows].split(self._pool_widths, 1)
        for tensor, values in zip(self._pooled_tensors.values(), columns, strict=True):
            batch.assign(tensor, selection, values.reshape(tensor.shape))
        batch.clear(self.data.qacc_warmstart, selection)
        return torch.as_tensor(observation)

    def _launch_kernels(self) -> None:
        for substep in range(self._task.frame_skip):
            if self._is_delayed:
                warp.copy(self.warp_data.ctrl, self._controls[substep])
            mujoco_warp.step(self.warp_model, self.warp_data)
        if "cfrc_ext" in self._task.fields:
            mujoco_warp.rne_postconstraint(self.warp_model, self.warp_data)

    def _capture_graph(self) -> object:
        """A step is hundreds of small kernels. Capture needs a stream other than torch's default one."""
        torch.cuda.synchronize()
        with warp.ScopedDevice(warp.device_from_torch(self.batch.device)):
            self._launch_kernels()  # loads the kernels, which capture forbids
            with warp.ScopedCapture() as capture:
                self._launch_kernels()
            warp.synchronize()
        self.data.overflow.zero_()  # those steps began at qpos0, where no episode need start
        return capture.graph

    @contextmanager
    def _use_torch_stream(self) -> Iterator[None]:
        device = self.batch.device
        stream = warp.stream_from_torch(device) if device.type == "cuda" else None
        with warp.ScopedDevice(warp.device_from_torch(device)), warp.ScopedStream(stream):
            yield

    def _sample_pool(self, exploring_fraction: float) -> tuple[dict[str, Array], HostMujocoBackend]:
        """Return the pool's columns by name, each of shape (rows, width), and a backend that made some."""
        task = self._task
        row_count = int(np.clip(POOL_ROWS_PER_ENV * self.batch.num_envs, MIN_POOL_ROWS, MAX_POOL_ROWS))
        chunks = []
        for entropy in self.batch.seed.generate_state(math.ceil(row_count / POOL_CHUNK_ROWS)):
            vec_env = task.make_vec_env(POOL_CHUNK_ROWS, np.random.SeedSequence(entropy))
            if exploring_fraction:
                vec_env.enable_exploring_starts(exploring_fraction)
            host = vec_env.backend
            assert isinstance(host, HostMujocoBackend)
            columns = {name: host.simulation.bind(name) for name in self._integration_fields}
            columns |= host.get_episode_arrays() | host.get_randomized_fields()
            columns["observation"] = task.observe(host.data).numpy()
            chunk = {name: values.reshape(POOL_CHUNK_ROWS, -1) for name, values in columns.items()}
            chunk["constraints"] = _count_constraints(host)
            chunks.append({name: values.astype(np.float32) for name, values in chunk.items()})
        assert isinstance(host, HostMujocoBackend)
        return {name: np.vstack([chunk[name] for chunk in chunks]) for name in chunks[0]}, host

    def _store_pool(self, pool: dict[str, Array]) -> None:
        columns = [pool[name] for name in (*self._pooled_tensors, "observation")]
        self._pool_widths = [column.shape[1] for column in columns]
        self._pool = self.batch.from_numpy(np.hstack(columns), torch.float32)


def _list_integration_fields(model: mujoco.MjModel) -> list[str]:
    """Return the fields of MjData that an initial state sets."""
    fields = ["qpos", "qvel"]
    if model.na:
        fields.append("act")
    if model.nhistory:
        fields += ["history", "time"]
    return fields


def _count_constraints(host: HostMujocoBackend) -> Array:
    """Return the number of constraint rows of the env with the most contacts, shape (1, 1)."""
    model = host.simulation.model
    data = mujoco.MjData(model)
    data.qpos = host.arrays.qpos[host.arrays.ncon.argmax()]
    mujoco.mj_fwdPosition(model, data)
    return np.array([[data.nefc]])


def _adapt_model(model: mujoco.MjModel) -> mujoco.MjModel:
    model = copy.copy(model)
    if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:  # which Warp lacks
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    return model


def _put_model(model: mujoco.MjModel, batch_sizes: dict[str, int]) -> mujoco_warp.Model:
    try:
        warp_model = mujoco_warp.put_model(model, batch_sizes)
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"MuJoCo Warp cannot simulate this model: {error} Use simulator host.") from None
    warp_model.opt.warn_overflow = False
    return warp_model


def _choose_capacities(
    model: mujoco.MjModel, contact_count: float, constraint_count: float
) -> dict[str, int]:
    """Return the buffer sizes per env, given the largest counts among the initial states."""
    contacts = min(MAX_CONTACTS, CONTACTS_PER_GEOM * model.ngeom)
    constraints = min(MAX_CONSTRAINTS, CONSTRAINTS_PER_DOF * model.nv)
    return {
        "nconmax": max(contacts, int(INITIAL_CAPACITY_FACTOR * contact_count)),
        "njmax": max(constraints, int(INITIAL_CAPACITY_FACTOR * constraint_count)),
    }
