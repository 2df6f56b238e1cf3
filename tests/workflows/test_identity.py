"""A run's identity changes with everything that determines its plant, and with nothing else."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from dataclasses import asdict
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.interpolate import CubicSpline

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.identity.run_record import begin_run, check_run_plant, check_same_code
from ctrl_rl.workflows.identity.tracker import Identity
from ctrl_rl.workflows.identity.value_hashes import hash_array
from ctrl_rl.workflows.job import resolve_job, resolve_stored_job
from fixtures import Steady, double_integrator, quick_train

PROJECT = {
    "plant.py": """\
import importlib
import json
import os
import time
from pathlib import Path

import ctrl_rl
import numpy as np
import torch
import tuning
from physics.constants import MASS

DIRECTORY = Path(__file__).parent
IMPORT_TIME = time.time()
PROCESS_ID = os.getpid()
LIMITS = json.loads((DIRECTORY / "limits.json").read_text())
TABLE = np.loadtxt(DIRECTORY / "table.csv")
SCALE = importlib.import_module("dynamic").SCALE


def dynamics(x, u):
    from friction import get_friction

    assert DIRECTORY and IMPORT_TIME and PROCESS_ID and "a" in {"a", "b", "c"}
    wall = torch.relu(x[..., 0] - tuning.WALL)
    force = SCALE * TABLE[1] * u[..., 0] - get_friction() * x[..., 1] - wall
    return torch.stack([x[..., 1], force / MASS], -1)


system = ctrl_rl.System(
    dynamics=dynamics,
    state_cost=lambda x: x.square().sum(-1),
    input_cost=1.0,
    state_bounds=([-1, -1], [1, 1]),
    input_bounds=(-LIMITS["force"], LIMITS["force"]),
    control_period=0.1,
)
""",
    "tuning.py": "WALL = 2.0\nPLOT_COLOR = 'red'\n",
    "dynamic.py": "SCALE = 1.0\n",
    "friction.py": "def get_friction():\n    return 0.5\n",
    "physics/constants.py": "from .units import KILOGRAM\n\nMASS = 3.0 * KILOGRAM\n",
    "physics/units.py": "KILOGRAM = 1.0\n",
    "limits.json": '{"force": 4}\n',
    "table.csv": "1.0\n2.0\n",
    "robot.xml": '<mujoco>\n<include file="body.xml"/>\n<actuator><motor joint="x"/></actuator>\n</mujoco>\n',
    "body.xml": """\
<mujoco>
<asset><mesh file="shape.obj"/></asset>
<worldbody><body><joint name="x" type="slide" axis="1 0 0" damping="1.0000001"/>
<geom type="mesh" mesh="shape"/></body></worldbody>
</mujoco>
""",
    "shape.obj": "v 0 0 0\nv 0.1 0 0\nv 0 0.1 0\nv 0 0 0.1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}
SYSTEM = "plant.py:system"
STORED_PROJECT = Path(__file__).parents[1] / "stored" / "format-1" / "project"


def write_project(directory, newline="\n"):
    for name, text in PROJECT.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, newline=newline)
    return directory


def edit_file(file, old, new):
    """Keep the modification time, which .pyc files and MuJoCo's asset cache rely on."""
    status = file.stat()
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def record_run(directory, **settings):
    directory.mkdir(parents=True)
    begin_run(run := Run(directory), resolve_job(settings))
    return run


def find_difference(first, second, role="task"):
    jobs = [resolve_job({"task": "pendulum", role: source}) for source in (first, second)]
    return jobs[0].identities[role].find_difference(jobs[1].identities[role])


@pytest.mark.parametrize(
    ("task", "file", "old", "new", "expected"),
    [
        (SYSTEM, "tuning.py", "2.0", "2.5", r"tuning\.WALL"),
        (SYSTEM, "physics/units.py", "1.0", "2.0", "MASS"),
        (SYSTEM, "friction.py", "0.5", "0.7", "get_friction"),
        (SYSTEM, "dynamic.py", "1.0", "1.5", "SCALE"),
        (SYSTEM, "limits.json", "4", "5", "input_bounds"),
        (SYSTEM, "table.csv", "2.0", "3.0", "TABLE"),
        (SYSTEM, "plant.py", "- wall", "+ wall", r"task\.dynamics differs"),
        ("robot.xml", "body.xml", "1.0000001", "1.0000002", "MuJoCo model"),
        ("robot.xml", "shape.obj", "v 0.1", "v 0.2", "MuJoCo model"),
    ],
)
def test_an_edit_within_one_process_is_refused_and_named(task, file, old, new, expected, tmp_path):
    run = record_run(tmp_path / "run", task=f"{write_project(tmp_path)}/{task}")
    check_run_plant(run)
    edit_file(tmp_path / file, old, new)
    for command in (check_run_plant, ctrl_rl.resume):
        with pytest.raises(InputError, match=f"code of task has changed.*{expected}"):
            command(run)
    edit_file(tmp_path / file, new, old)
    check_same_code(run, resolve_stored_job(run, {}))


def test_an_edit_that_the_plant_does_not_reach_stops_only_training(tmp_path):
    run = record_run(tmp_path / "run", task=f"{write_project(tmp_path)}/{SYSTEM}")
    edit_file(tmp_path / "tuning.py", "red", "tan")
    with pytest.raises(InputError, match="the module tuning differs"):
        ctrl_rl.resume(run)
    edit_file(tmp_path / "plant.py", "def dynamics", "def lyapunov(x):\n    return x\n\n\n# f\ndef dynamics")
    check_run_plant(run)


def test_a_module_that_the_program_imported_is_used_until_its_file_is_edited(tmp_path, monkeypatch):
    task = f"{write_project(tmp_path)}/{SYSTEM}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tuning", raising=False)
    monkeypatch.setattr("ctrl_rl.workflows.user_modules._finder.directory", tmp_path)
    __import__("tuning").WALL = 0.25

    def get_wall_force():
        system = resolve_job({"task": task}).task.get_system()
        return -3 * system.dynamics(torch.tensor([1.0, 0]), torch.zeros(1))[1].item()

    assert get_wall_force() == pytest.approx(0.75)
    (tmp_path / "tuning.py").write_text("WALL = 0.5\n")
    assert get_wall_force() == pytest.approx(0.5)


@pytest.mark.slow
def test_another_process_directory_and_line_ending_give_the_same_identity(tmp_path):
    first = write_project(tmp_path / "first")
    second = write_project(tmp_path / "a" / "second", newline="\r\n")
    script = (
        "import dataclasses, json, sys; from ctrl_rl.workflows.job import resolve_job\n"
        "identities = [resolve_job({'task': task}).identities['task'] for task in sys.argv[1:]]\n"
        "print(json.dumps([dataclasses.asdict(identity) for identity in identities]))"
    )
    tasks = [SYSTEM, "robot.xml", "Pendulum-v1", "gymnasium:MountainCarContinuous-v0"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script, *tasks], cwd=second, env=environment)
    for task, stored in zip(tasks, json.loads(output), strict=True):
        identity = resolve_job({"task": f"{first}/{task}" if "." in task else task}).identities["task"]
        assert Identity(**stored).find_difference(identity) is None
        assert Identity(**stored).digest == identity.digest


class Configurable(Steady):
    wind = 0.0

    def __init__(self, **parameters):
        super().__init__()
        vars(self).update(parameters)
        self.created = time.time(), uuid.uuid4().hex, np.random.default_rng().random()


def make_pendulum(**arguments):
    return gymnasium.make("Pendulum-v1", **arguments)


def set_attribute(env, name, value):
    setattr(env.unwrapped, name, value)
    return env


def make_cartpole(gravity):
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -gravity
    return env


def make_network_system(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = torch.nn.Linear(2, 2, bias=False)
    return double_integrator(state_cost=lambda x: network(x.float()).square().sum(-1).to(x))


SOURCES = {
    "constructor argument": lambda value: make_pendulum(g=value),
    "closure": lambda value: lambda: make_pendulum(g=value),
    "default argument": lambda value: lambda g=value: make_pendulum(g=g),
    "partial": lambda value: partial(make_pendulum, g=value),
    "attribute": lambda value: set_attribute(make_pendulum(), "max_speed", value),
    "time limit": lambda value: make_pendulum(max_episode_steps=value),
    "wrapper argument": lambda value: wrappers.ClipReward(make_pendulum(), -value, 0),
    "wrapper function": lambda value: wrappers.TransformReward(
        make_pendulum(), lambda reward: value * reward
    ),
    "added wrapper": lambda value: make_pendulum() if value == 2 else gymnasium.Wrapper(make_pendulum()),
    "vector env": lambda value: lambda: gymnasium.make_vec("Pendulum-v1", 2, "sync", g=value),
    "MuJoCo option": lambda value: lambda: make_cartpole(value),
    "overridden class default": lambda value: lambda: Configurable(**({} if value == 2 else {"wind": value})),
    "nested container": lambda value: lambda: Configurable(table={"gains": [np.array([1.0, value])]}),
    "spline": lambda value: lambda: Configurable(curve=CubicSpline([0, 1, 2], [0, 1, value])),
    "System closure": lambda value: double_integrator(
        state_cost=lambda x: x.square().clamp(max=value).sum(-1)
    ),
    "network weights": make_network_system,
}


@pytest.mark.parametrize("make_source", SOURCES.values(), ids=SOURCES)
def test_objects_are_identified_by_their_parameters(make_source):
    assert find_difference(make_source(2), make_source(2)) is None
    assert find_difference(make_source(2), make_source(10)) is not None


def test_a_phi_is_identified_by_its_closure():
    def make_phi(weight):
        return torch.no_grad()(lambda x: weight * x.square().sum(-1))

    assert find_difference(make_phi(1.0), make_phi(1.0), "phi") is None
    assert "weight" in find_difference(make_phi(1.0), make_phi(1.5), "phi")


@pytest.mark.parametrize("name", ["Pendulum-v1", "Reacher-v5"])
def test_using_an_env_does_not_change_its_identity(name):
    used_env = wrappers.RecordEpisodeStatistics(gymnasium.make(name))
    used_env.reset()
    for _ in range(3):
        used_env.step(used_env.action_space.sample())
    assert find_difference(wrappers.RecordEpisodeStatistics(gymnasium.make(name)), used_env) is None


@pytest.mark.slow
def test_a_file_that_an_env_reads_while_stepping_counts_and_its_log_does_not(tmp_path):
    reward_file = tmp_path / "reward.txt"
    log_file = tmp_path / "log.txt"
    reward_file.write_text("1")

    class Reader(Steady):
        def step(self, action):
            log_file.write_text(uuid.uuid4().hex)
            observation, _, *rest = super().step(action)
            return observation, float(reward_file.read_text()) * bool(log_file.read_text()), *rest

    run = quick_train(Reader, tmp_path / "run")
    log_file.write_text("edited")
    check_run_plant(run, Reader)
    reward_file.write_text("2")
    with pytest.raises(InputError, match=r"the data file reward\.txt differs"):
        check_run_plant(run, Reader)


@pytest.mark.parametrize("task", [SYSTEM, "robot.xml"])
def test_a_moved_project_is_found_and_a_copy_uses_its_own_files(task, tmp_path):
    original = write_project(tmp_path / "original" / "models").parent
    (original / "phi.py").write_text("def phi(x):\n    return x.square().sum(-1)\n")
    record_run(original / "runs" / "a", task=f"{original}/models/{task}", phi=f"{original}/phi.py:phi")
    copied_run = Run(shutil.copytree(original, tmp_path / "copy") / "runs" / "a")
    assert copied_run.config.task == f"{tmp_path}/copy/models/{task}"
    assert copied_run.config.phi == f"{tmp_path}/copy/phi.py:phi"
    edit_file(tmp_path / "copy/models/physics/units.py", "1.0", "2.0")
    edit_file(tmp_path / "copy/models/body.xml", "1.0000001", "2")
    check_run_plant(Run(original / "runs" / "a"))
    with pytest.raises(InputError, match="has changed"):
        check_run_plant(copied_run)

    separated_run = Run(shutil.copytree(original / "runs" / "a", tmp_path / "elsewhere" / "b" / "a"))
    assert separated_run.config.task == f"{original}/models/{task}"
    moved_run = Run(original.rename(tmp_path / "moved") / "runs" / "a")
    check_same_code(moved_run, resolve_stored_job(moved_run, {}))


def test_a_copy_of_a_format_1_project_uses_its_own_plant_while_the_original_exists(tmp_path):
    original = shutil.copytree(STORED_PROJECT, tmp_path / "original")
    edit_file(original / "runs/ppo/config.yaml", "/project/", f"{original}/")
    copy = shutil.copytree(original, tmp_path / "copy")
    edit_file(copy / "plant.py", "input_cost=1.0", "input_cost=2.0")
    check_run_plant(Run(original / "runs/ppo"))
    with pytest.raises(InputError, match=r"has changed .*/copy/plant\.py"):
        check_run_plant(Run(copy / "runs/ppo"))


def test_a_moved_run_finds_its_solution(tmp_path):
    original = shutil.copytree(STORED_PROJECT, tmp_path / "original")
    record_run(original / "runs/a", task=f"{original}/{SYSTEM}", solution=original / "runs/certified")
    run = Run(original.rename(tmp_path / "moved") / "runs/a")
    assert run.config.solution == f"{tmp_path}/moved/runs/certified"
    check_same_code(run, resolve_stored_job(run, {}))


@given(arrays(np.float32, (3, 4), elements=st.floats(width=32)), st.integers(0, 11))
def test_an_array_hash_follows_the_values_and_not_the_layout_or_type(array, index):
    expected = hash_array(array)
    assert hash_array(np.asfortranarray(array, np.float64)) == hash_array(torch.tensor(array)) == expected
    changed = array.copy()
    changed.flat[index] = np.nextafter(np.nan_to_num(array.flat[index]), np.float32(0.3))
    assert (hash_array(changed) == expected) == np.array_equal(changed, array, equal_nan=True)


def test_an_identity_survives_json(tmp_path):
    identity = resolve_job({"task": f"{write_project(tmp_path)}/{SYSTEM}"}).identities["task"]
    assert Identity(**json.loads(json.dumps(asdict(identity), allow_nan=False))) == identity


@pytest.mark.slow
def test_a_file_can_be_loaded_before_any_identity_is_tracked(tmp_path):
    script = "from ctrl_rl.workflows.user_code import load_system; load_system('plant.py:system')"
    subprocess.run([sys.executable, "-c", script], cwd=write_project(tmp_path), check=True)
