import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.functional import hessian

from ctrl_envs import exact, swingup
from ctrl_rl.solvers.hjb.problem import Problem

ACROBOT = Problem(swingup.acrobot())
NOISY = Problem(exact.stochastic_lq())
random_weights = given(seed=st.integers(0, 2**32), branch_count=st.sampled_from([1, 4]))
few_examples = settings(max_examples=10, deadline=None, derandomize=True)


def make_random_value(problem, seed, branch_count):
    torch.manual_seed(seed)
    value = problem.make_value(8, branch_count).double()
    for weight in value.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight)
    return value, 3 * problem.sample_states(200, np.random.default_rng(seed)).double()


@pytest.mark.parametrize("problem", [ACROBOT, NOISY])
@few_examples
@random_weights
def test_the_written_gradient_is_that_of_autodiff(problem, seed, branch_count):
    value, x = make_random_value(problem, seed, branch_count)
    cost_to_go, gradient = value(x.requires_grad_())
    torch.testing.assert_close(gradient, torch.autograd.grad(cost_to_go.sum(), x)[0])


@few_examples
@random_weights
def test_any_weights_give_a_positive_definite_periodic_function_that_is_phi_at_the_goal(seed, branch_count):
    value, x = make_random_value(ACROBOT, seed, branch_count)
    goal = torch.zeros(4).double()
    cost_to_go = value(x)[0]
    assert cost_to_go.min() > 0
    assert value(goal)[0] == 0
    torch.testing.assert_close(value(x + x.new_tensor([2 * math.pi, -2 * math.pi, 0, 0]))[0], cost_to_go)
    np.testing.assert_allclose(hessian(lambda x: value(x)[0], goal).detach() / 2, ACROBOT.P, rtol=1e-5)
