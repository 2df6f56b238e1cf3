"""Compiled training, on the CPU and on real or simulated GPUs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ctrl_rl import InputError
from ctrl_rl.compilation.compiled_step import CompiledStep, has_compiler
from ctrl_rl.compilation.matmul import MIN_MULTIPLICATIONS
from ctrl_rl.compilation.step_graph import trace_step
from ctrl_rl.workflows.job import resolve_job
from fixtures import (
    QUICK,
    Aim,
    double_integrator,
    make_trainer,
    quick_train,
    run_training_steps,
    same_weights,
)

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
cases = pytest.mark.parametrize(("algo", "task"), [("ppo", "double-pendulum-recovery"), ("ddpg", "pendulum")])


@pytest.mark.slow
@needs_compiler
@devices
@cases
def test_compiled_training_follows_eager_training_and_repeats_exactly(algo, task, device):
    eager, compiled, concurrent = (
        run_training_steps(
            make_trainer(task, algo=algo, steps=384, compile=compiles, device=device, threads=threads)
        )
        for compiles, threads in ((False, 1), (True, 1), (True, 2))
    )
    assert compiled.compiled_steps
    assert all(step.is_compiled for step in compiled.compiled_steps)
    untrained = make_trainer(task, algo=algo, steps=384, device=device).agent
    parameters = (agent.parameters() for agent in (untrained, compiled, eager))
    for initial, actual, expected in zip(*parameters, strict=True):
        assert (actual - expected).norm() <= 0.02 * (expected - initial).norm() + 1e-7
    assert device == "cuda" or same_weights(compiled, concurrent)


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        *((task, {}) for task in ("double-pendulum-recovery", "pendulum", "Pusher-v5", "Ant-v5")),
        ("cartpole-mujoco", {"hjb.form": "slope"}),
        ("Reacher-v5", {"reward.increment": True, "reward.kernel": True}),
    ],
)
def test_the_inner_loop_stays_on_its_device(algo, task, settings, monkeypatch):
    """The meta device stands in for a GPU. It refuses to mix with the CPU, and has no values to read."""

    class MetaGenerator(torch.Generator):
        device = torch.device("meta")

    job = resolve_job(QUICK | settings | {"task": task, "algo": algo, "steps": 256}, optional_keys=QUICK)
    config = job.config.model_copy(update={"device": "meta"})
    job = replace(job, resolution=replace(job.resolution, config=config))
    vec_env = job.task.make_vec_env(8, np.random.SeedSequence(0))
    monkeypatch.setattr(torch, "Generator", lambda device: MetaGenerator())
    agent = job.build_agent(vec_env.observation)
    monkeypatch.undo()
    version = agent.critic_optimizer.count._version
    for tick in range(16):
        action = agent.act(vec_env.observation.to("meta"), tick)
        agent.learn(vec_env.step(torch.zeros(action.shape)).to("meta"), tick)
    assert action.is_meta
    assert agent.critic_optimizer.count._version > version


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo", "hjb.form": "slope"},
        {"algo": "ppo", "reward.increment": True, "reward.kernel": True},
        {"algo": "ddpg", "hjb.form": "slope"},
        {"algo": "ddpg", "reward.increment": True, "reward.kernel": True},
        {"algo": "ddpg", "ddpg.advantage_rate": True, "ddpg.noise": "ou", "hjb.enabled": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_critic_and_loss_traces_into_graphs_that_follow_eager_training(settings, monkeypatch):
    def skip_inductor(graph, examples, captured):
        return lambda *inputs: graph(*inputs, *captured)

    monkeypatch.setattr("ctrl_rl.compilation.compiled_step._compile_graph", skip_inductor)
    monkeypatch.setattr("ctrl_rl.workflows.machine.has_compiler", lambda: True)
    common = {"steps": 256, "device": "cpu"}
    traced = run_training_steps(make_trainer("double-pendulum-recovery", compile=True, **common | settings))
    eager = run_training_steps(make_trainer("double-pendulum-recovery", compile=False, **common | settings))
    assert all(step.is_compiled for step in traced.compiled_steps)
    assert traced.metrics() == pytest.approx(eager.metrics(), rel=1e-3, abs=1e-6)


@pytest.mark.slow
@cases
def test_each_step_is_one_graph_that_stays_on_a_fake_gpu(algo, task, monkeypatch):
    """A CPU build of torch cannot index fake CUDA tensors from Python, so they go through the traces."""
    traces = []

    def record_graph(graph, examples, captured):
        traces.append((graph, [*examples, *captured]))
        return lambda *tensors: graph(*tensors, *captured)

    monkeypatch.setattr("ctrl_rl.compilation.compiled_step._compile_graph", record_graph)
    monkeypatch.setattr("ctrl_rl.workflows.machine.has_compiler", lambda: True)
    simulator = "torch" if task == "pendulum" else "host"
    agent = run_training_steps(
        make_trainer(task, algo=algo, steps=256, compile=True, device="cpu", simulator=simulator)
    )
    assert len(traces) == len(agent.compiled_steps) >= 3
    for graph, tensors in traces:
        with torch.no_grad():
            torch.compile(graph, fullgraph=True, backend="eager")(*tensors)
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda", 0))
        graph.recompile()
        with FakeTensorMode(), torch.no_grad():  # reading a value, or mixing devices, raises
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in tensors]
            assert all(output.is_cuda for output in graph(*fakes))


def test_constants_from_the_host_are_moved_to_the_steps_device():
    offset = torch.ones(2)
    x = torch.ones(2, device="meta")
    graph, captured = trace_step(lambda x: x + offset.to(x) + torch.arange(2).to(x), [x])
    assert [tensor.device.type for tensor in captured] == ["meta"]
    assert "cpu" not in graph.code


def test_a_step_that_branches_on_a_tensor_is_refused():
    with pytest.raises(InputError, match=r"torch\.where"):
        trace_step(lambda x: x + 1 if x.sum() > 0 else x, [torch.ones(2)])


@pytest.mark.slow
@needs_compiler
def test_large_products_and_their_gradients_are_correct(monkeypatch):
    monkeypatch.setattr("ctrl_rl.compilation.matmul.USES_ONEDNN", True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(200, 150)
    x = torch.randn(MIN_MULTIPLICATIONS // 30_000 + 1, 200)

    def step(x):
        return torch.autograd.grad(layer(x).square().mean(), layer.weight)[0]

    assert "ctrl_rl.mm" in trace_step(step, [x])[0].code
    compiled = CompiledStep(step, layer)
    torch.testing.assert_close(compiled(x), step(x))
    assert compiled.is_compiled


def test_without_a_compiler_training_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    agent = run_training_steps(make_trainer("pendulum", steps=256, compile=True))
    assert agent.config.compile is False
    assert not agent.compiled_steps
    assert "No C++ compiler" in caplog.text


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({"algo": "ppo", "hidden": [64, 64]}, "cpu"),
        ({}, "cuda"),
        ({"steps": 3000}, "cpu"),
        ({"task": "pendulum"}, "cuda"),
        ({"task": Aim}, "cuda"),
        ({"task": double_integrator()}, "cpu"),
        ({"task": double_integrator(), "simulator": "torch"}, "cuda"),
        ({"phi": lambda x: x.square().sum(-1)}, "cpu"),
        ({"extra_losses": lambda agent, batch: batch.reward.mean()}, "cpu"),
    ],
)
def test_auto_selects_a_gpu_only_for_long_heavy_runs_of_built_in_code(settings, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    job = resolve_job({"task": "HalfCheetah-v5", "algo": "ddpg", "hidden": [256, 256]} | settings)
    assert job.config.device == device


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA device"):
        resolve_job({"task": "pendulum", "device": "cuda"})


@pytest.mark.slow
@devices
@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_a_run_on_any_device_saves_a_trained_controller_that_runs_on_the_cpu(algo, device, tmp_path, caplog):
    """Aim's return is about 0 for an untrained policy and 3 for the optimal one."""
    settings = {
        "steps": 4096 if algo == "ppo" else 2048,
        algo: {"epochs": 6, "learning_rate": 0.02} if algo == "ppo" else {"learning_rate": 0.003},
        "evaluation": {"episodes": 16, "final_episodes": 16},
    }
    run = quick_train(Aim, tmp_path, algo=algo, device=device, compile=device == "cuda", **settings)
    assert run.summary["device"] == device
    assert "uncompiled" not in caplog.text
    assert run.metrics[0]["eval_return"] < 1
    assert run.summary["return_mean"] > 2.5
    actions = run.controller([[1e4 - 1, 7.0], [1e4 + 1, 7.0]])
    np.testing.assert_allclose(actions, [[2, -1], [5, 0]], atol=0.3)
