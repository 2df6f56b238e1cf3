import torch

import ctrl_rl

system = ctrl_rl.System(
    dynamics=lambda x, u: torch.stack([x[..., 1], x[..., 0].sin() + u[..., 0]], -1),
    state_cost=lambda x: x.square().sum(-1),
    input_cost=1,
    state_bounds=([-2, -2], [2, 2]),
    input_bounds=(-2, 3),
    control_period=0.02,
)
