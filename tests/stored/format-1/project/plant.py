import torch
from parameters import DAMPING

import ctrl_rl

system = ctrl_rl.System(
    dynamics=lambda x, u: torch.stack([x[..., 1], x[..., 0].sin() - DAMPING * x[..., 1] + u[..., 0]], -1),
    state_cost=lambda x: x.square().sum(-1),
    input_cost=1.0,
    state_bounds=([-1, -1], [1, 1]),
    input_bounds=(-5, 5),
    control_period=0.1,
)
