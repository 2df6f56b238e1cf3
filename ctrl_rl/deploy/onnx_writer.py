"""One ONNX graph with everything in it: normalizer, base action, network and bounds."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ctrl_rl.deploy.controller import FORMAT_VERSION, INTERFACE_KEY, VERSION_KEY
from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.deploy.linear_algebra import UnrolledSolves
from ctrl_rl.errors import InputError, list_causes

EXAMPLE_BATCH_SIZE = 10_007
"""It differs from every other dimension, because the tracer ties equal dimensions together."""


class _Exportable(nn.Module):
    """The graph of controller.onnx, for the deployed `interface`. Privileged entries are zeros."""

    def __init__(self, policy: nn.Module, memory: ControllerMemory | None, interface: Interface) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu()
        self.memory = memory
        self.privileged_size = interface.privileged_size
        self.command_low = torch.tensor(interface.command_low)
        self.command_high = torch.tensor(interface.command_high)

    def forward(self, observation: Tensor, state: Tensor | None = None, command: Tensor | None = None) -> Any:
        if self.privileged_size:
            zeros = observation.new_zeros(observation.shape[0], self.privileged_size)
            observation = torch.cat([observation, zeros], -1)
        if command is not None:
            command = command.maximum(self.command_low).minimum(self.command_high)
        parts = [part for part in (observation, state, command) if part is not None]
        with UnrolledSolves():
            action = self.policy(torch.cat(parts, -1) if len(parts) > 1 else observation)
            if self.memory is None or state is None:
                return action
            action = self.memory.limit_action(state, action)
            return action, self.memory(observation, state, action, command)


def export_onnx(policy: nn.Module, interface: Interface, memory: ControllerMemory | None = None) -> bytes:
    """Return the contents of a controller.onnx.

    Args:
        policy: Maps observations of shape (batch_size, observation_size) to bounded actions.
        interface: The task's interface.
        memory: The update of the controller's state, if it has one.

    Raises:
        InputError: The policy uses an operation that ONNX lacks.
    """
    interface = interface.as_deployed()
    batch = torch.export.Dim("batch")
    sizes = {
        "observation": interface.observation_size,
        "state": interface.state_size,
        "command": interface.command_size,
    }
    examples = {
        name: torch.zeros(EXAMPLE_BATCH_SIZE, size, dtype=torch.float32)
        for name, size in sizes.items()
        if size
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports each optional package that is absent
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Exportable(policy, memory, interface).eval(),
                kwargs=examples,
                input_names=list(examples),
                output_names=["action", "next_state"] if interface.state_size else ["action"],
                dynamic_shapes={name: {0: batch} for name in examples},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            "The controller cannot be written as ONNX, so write this part of your code another way: "
            f"{str(list_causes(error)[-1]).strip().splitlines()[0]} The checkpoint is saved."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that trained it
    program.model.metadata_props[VERSION_KEY] = str(FORMAT_VERSION)
    program.model.metadata_props[INTERFACE_KEY] = json.dumps(asdict(interface))
    return bytes(program.model_proto.SerializeToString())
