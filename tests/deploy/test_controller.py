import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from ctrl_rl import Controller, InputError
from ctrl_rl.deploy.onnx_writer import export_onnx
from fixtures import Aim, Keyed, make_trainer, run_training_steps


def export_trained_policy(task, algo, directory):
    trainer = make_trainer(task, algo=algo, steps=256)
    policy = run_training_steps(trainer).policy
    (directory / "controller.onnx").write_bytes(export_onnx(policy, trainer.job.task.interface))
    return Controller.load(directory), policy, trainer.vec_env.observation


@pytest.mark.parametrize(
    ("task", "algo"), [(Aim, "ppo"), (Aim, "ddpg"), ("pendulum", "ddpg"), ("Reacher-v5", "ppo")]
)
def test_the_controller_gives_the_trainers_actions_within_bounds(task, algo, tmp_path):
    controller, policy, observation = export_trained_policy(task, algo, tmp_path)
    np.testing.assert_allclose(
        controller(observation.double().numpy()), policy(observation).detach(), atol=1e-4
    )
    extreme_actions = controller(1e4 * np.random.default_rng(0).normal(size=(500, observation.shape[1])))
    assert (extreme_actions >= controller.interface.action_low).all() and (
        extreme_actions <= controller.interface.action_high
    ).all()


def test_dict_keys_may_come_in_any_order(tmp_path):
    controller, policy, _ = export_trained_policy(Keyed, "ppo", tmp_path)
    expected = policy(torch.tensor([-1.0, 1.0, 2.0])).detach()
    np.testing.assert_allclose(controller({"speed": [1, 2], "angle": [-1]}), expected, atol=1e-5)
    np.testing.assert_allclose(controller({"angle": [-1], "speed": [1, 2]}), expected, atol=1e-5)
    with pytest.raises(InputError, match="'speed'"):
        controller({"angle": [-1]})


def test_any_batch_shape_is_kept(finished_run):
    controller = Controller.load(finished_run.controller_file)
    batch = np.random.default_rng(0).normal(size=(2, 3, 9))
    assert controller(batch).shape == (2, 3, 1)
    np.testing.assert_allclose(controller(batch)[1, 2], controller(batch[1, 2].tolist()), atol=1e-6)


def test_the_base_action_is_right_on_the_axes(finished_run):
    """An exact zero sine or cosine is where an exported atan2 goes wrong."""
    policy = make_trainer("double-pendulum-recovery", algo="lqr").agent.policy
    points = torch.zeros(5, 9)
    points[:, 4] = 1
    points[:, [1, 3]] = torch.tensor([[0, 1], [-0.0, -1], [1, 0], [-1, 0], [0, 0.0]])
    file = finished_run.path.parent / "greedy.onnx"
    file.write_bytes(export_onnx(policy, finished_run.controller.interface))
    np.testing.assert_allclose(Controller.load(file)(points.numpy()), policy(points), atol=1e-5)


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ([np.nan] + [0] * 8, "NaN"),
        ([np.inf] * 9, "infinity"),
        ([0] * 8, "shape"),
        ("up", "numbers"),
        (0, "shape"),
    ],
)
def test_a_bad_observation_never_gives_a_torque(observation, cause, finished_run):
    with pytest.raises(InputError, match=cause):
        finished_run.controller(observation)


def test_missing_corrupt_and_later_files_are_refused(finished_run, tmp_path):
    with pytest.raises(InputError, match="no controller"):
        Controller.load(tmp_path)
    file = tmp_path / "controller.onnx"
    file.write_bytes(finished_run.controller_file.read_bytes()[:200])
    with pytest.raises(InputError, match="not a readable"):
        Controller.load(tmp_path)
    model = onnx.load(finished_run.controller_file)
    next(entry for entry in model.metadata_props if "version" in entry.key).value = "99"
    onnx.save(model, file)
    with pytest.raises(InputError, match="Upgrade"):
        Controller.load(tmp_path)
    for metadata, cause in [({}, "not written by ctrl_rl"), ({"ctrl_rl.format_version": "2"}, "corrupt")]:
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, file)
        with pytest.raises(InputError, match=cause):
            Controller.load(tmp_path)


def test_running_a_controller_imports_no_torch_and_sends_no_telemetry(finished_run):
    script = (
        "import os, sys, ctrl_rl; ctrl_rl.Controller.load(sys.argv[1])([0.1] * 9);"
        "print('torch' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, finished_run.path], text=True, env={})
    assert output == "False 1\n"


def test_the_file_holds_no_path_of_the_machine_that_trained_it(finished_run):
    assert b".py" not in finished_run.controller_file.read_bytes()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_with_its_own_integrators(clone):
    original = Controller.load(Path(__file__).parents[1] / "stored" / "format-2")
    observation = [0.1, 0.0, 0.0, 0.0]
    first_action = original(observation)
    duplicate = clone(original)
    expected = [original(observation) for _ in range(3)]
    assert not np.array_equal(expected[0], first_action)
    assert np.array_equal([duplicate(observation) for _ in range(3)], expected)
