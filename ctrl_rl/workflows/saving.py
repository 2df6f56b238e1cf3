"""Writing a run's controller.onnx, with what `export` needs to decide whether it is safe."""

import json

import onnx
from torch import nn

from ctrl_rl.deploy.controller import FAILURE_KEY, LOOP_KEY, Controller
from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.deploy.onnx_writer import export_onnx
from ctrl_rl.errors import InputError
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.task import Task
from ctrl_rl.workflows.sampled_loop import measure_sampled_loop


def save_controller(
    run: Run,
    policy: nn.Module,
    task: Task,
    interface: Interface | None = None,
    *,
    memory: ControllerMemory | None = None,
    failure_reason: str | None = None,
) -> None:
    """Write `policy` as the run's controller.

    Args:
        run: The run directory.
        policy: Maps the task's observations to bounded actions.
        task: Its model, if it has one, gives the stability of the sampled loop.
        interface: Replaces `task.interface`.
        memory: Replaces `task.memory`, the update of the controller's state.
        failure_reason: Why the solve that produced `policy` did not converge.
    """
    model = export_onnx(policy, interface or task.interface, task.memory if memory is None else memory)
    metadata = {} if failure_reason is None else {FAILURE_KEY: failure_reason}
    try:
        equilibrium = task.equilibrium()
    except InputError:  # Method plain also trains plants that cannot be linearized or stabilized.
        equilibrium = None
    if equilibrium is not None:
        loop = measure_sampled_loop(Controller(model, run.controller_file), equilibrium)
        if loop is not None:
            metadata[LOOP_KEY] = json.dumps(loop._asdict())
    proto = onnx.load_from_string(model)
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    run.write_controller(proto.SerializeToString())
