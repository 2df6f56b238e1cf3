"""Levels with known answers, and candidates with injected faults."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import solve_continuous_lyapunov

import ctrl_rl
from ctrl_envs.attraction import reversed_van_der_pol
from ctrl_rl import InputError, System
from fixtures import double_integrator


def certify_quickly(system, lyapunov, **options):
    return ctrl_rl.certify(system, lyapunov=lyapunov, threads=1, **{"region": {"proof_seconds": 8}} | options)


def make_system(dynamics, box=(1, 1), **options):
    return System(dynamics=dynamics, state_bounds=(-np.array(box), box), **options)


def sum_squares(x):
    return x.square().sum(-1)


def compute_textbook_value(x):
    return 1.5 * x[..., 0] ** 2 - x[..., 0] * x[..., 1] + x[..., 1] ** 2


def compute_riccati_value(x):
    return math.sqrt(3) * sum_squares(x) + 2 * x[..., 0] * x[..., 1]


def compute_lqr_input(x):
    return -x[..., :1] - math.sqrt(3) * x[..., 1:]


def compute_bump(x, center, width):
    return torch.exp(-sum_squares((x - x.new_tensor(center)) / width))


def test_the_level_of_reversed_van_der_pol_is_2_304478():
    system = reversed_van_der_pol()
    largest = certify_quickly(system, compute_textbook_value)
    below = certify_quickly(system, compute_textbook_value, level=2.3044)
    above = certify_quickly(system, compute_textbook_value, level=2.3045)
    assert (largest.status, below.status, above.status) == ("proven", "proven", "refuted")
    assert below.level == 2.3044
    assert 2.30447 < above.level <= 2.304478
    assert 2.30447 < largest.level <= 2.304478
    ellipse = math.pi * largest.level / math.sqrt(1.25)
    assert 0.9995 * ellipse < largest.volume <= ellipse
    assert np.abs(largest.counterexample) == pytest.approx([0.85592, 0.75048], abs=5e-3)
    x = torch.tensor([above.counterexample], requires_grad=True, dtype=torch.float64)
    assert compute_textbook_value(x) <= 2.3045
    assert (torch.autograd.grad(compute_textbook_value(x), x)[0] * system.dynamics(x, None)).sum() > 0


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.integers(1, 3))
def test_a_radial_plant_is_proven_up_to_its_limit_cycle(seed, size):
    """ẋ = (1 − xᵀPx)·Ax with A stable and V = xᵀPx: the region is the ellipsoid V < 1."""
    random = np.random.default_rng(seed)
    A = random.normal(size=(size, size))
    A -= (np.linalg.eigvals(A).real.max() + 0.3) * np.eye(size)
    P = solve_continuous_lyapunov(A.T, -np.eye(size))

    def compute_value(x):
        return (x @ x.new_tensor(P) * x).sum(-1)

    box = random.uniform(1.1, 3, size) * np.sqrt(np.linalg.inv(P).diagonal())
    certificate = certify_quickly(
        make_system(lambda x: (1 - compute_value(x))[..., None] * (x @ x.new_tensor(A.T)), box), compute_value
    )
    ellipsoid = math.pi ** (size / 2) / math.gamma(size / 2 + 1) / math.sqrt(np.linalg.det(P))
    assert 0.999 < certificate.level < 1
    assert 0.995 * ellipsoid < certificate.volume < ellipsoid


def test_a_violation_on_a_tiny_set_limits_the_level():
    certificate = certify_quickly(
        make_system(lambda x: x * (1.001 * compute_bump(x, [0.3, 0.4], 1e-5)[..., None] - 1)), sum_squares
    )
    assert 0.2499 < certificate.level < 0.25
    assert certificate.counterexample == pytest.approx([0.3, 0.4], abs=1e-5)


def test_a_circle_of_equilibria_with_no_area_limits_the_level():
    system = make_system(lambda x: -x * (sum_squares(x)[..., None] - 0.25) ** 2)
    assert 0.24 < certify_quickly(system, sum_squares).level < 0.25


def test_outward_flow_at_a_face_limits_the_level():
    """V decreases everywhere, but the spiral leaves the box as soon as the level set touches it."""
    spiral = make_system(lambda x: x @ x.new_tensor([[-1e-6, 1], [-1, -1e-6]]), (1, 2))
    certificate = certify_quickly(spiral, sum_squares)
    assert 0.9999 < certificate.level < 1.0001
    assert "leaves state_bounds" in certificate.reason


def test_inward_flow_lets_the_region_fill_the_box():
    certificate = certify_quickly(make_system(lambda x: -x, (1, 2)), sum_squares)
    assert certificate.proven
    assert certificate.level >= 5
    assert certificate.volume == pytest.approx(8, rel=1e-3)
    assert certificate.volume <= 8


@pytest.mark.parametrize(
    ("dynamics", "lyapunov"),
    [
        pytest.param(lambda x: x * (1e-8 - sum_squares(x)[..., None]), sum_squares, id="a tiny limit cycle"),
        pytest.param(
            lambda x: x * (2 * compute_bump(x, [0, 0], 1e-6)[..., None] - 1),
            sum_squares,
            id="unstable within 1e-6",
        ),
        pytest.param(
            lambda x: x * (2 * compute_bump(x, [1e-6, 0], 1e-7)[..., None] - 1),
            sum_squares,
            id="a fault 1e-6 away",
        ),
        pytest.param(
            lambda x: -x,
            lambda x: sum_squares(x) * (1 - 2 * compute_bump(x, [0, 0], 1e-5)),
            id="V dips below zero",
        ),
        pytest.param(lambda x: -x, lambda x: sum_squares(x) - 1e-6, id="V is negative at the equilibrium"),
        pytest.param(lambda x: -x, lambda x: sum_squares(x - 1e-4), id="V's minimum is elsewhere"),
        pytest.param(lambda x: -x, lambda x: x[..., 0] ** 2, id="V is semidefinite"),
        pytest.param(lambda x: x, lambda x: -sum_squares(x), id="V decreases but is negative"),
        pytest.param(
            lambda x: x @ x.new_tensor([[0, -1], [1, -1]]), sum_squares, id="V is stationary on a line"
        ),
        pytest.param(lambda x: x @ x.new_tensor([[0, -1], [1, 0]]), sum_squares, id="a center"),
        pytest.param(lambda x: -x + 1e-7 * x.sign(), sum_squares, id="a repelling jump at the equilibrium"),
        pytest.param(
            lambda x: -x + 1.5 * x.relu(), sum_squares, id="unstable on one side of a nondifferentiable point"
        ),
    ],
)
def test_a_fault_next_to_the_equilibrium_is_never_certified(dynamics, lyapunov):
    certificate = certify_quickly(make_system(dynamics), lyapunov)
    assert certificate.level < 1e-11
    assert certificate.volume < 1e-10


def test_another_basin_of_v_is_excluded():
    """A damped pendulum over three turns: V repeats with each, and their basins meet at the top, at V = 4."""

    def compute_energy(x):
        angle, rate = x.unbind(-1)
        return rate**2 / 2 + (rate + 0.5 * angle.sin()) ** 2 / 2 + 2 * (1 - angle.cos())

    pendulum = make_system(lambda x: torch.stack([x[..., 1], -x[..., 0].sin() - x[..., 1]], -1), (10, 4))
    certificate = certify_quickly(pendulum, compute_energy)
    x = torch.tensor(np.random.default_rng(0).uniform([-math.pi, -4], [math.pi, 4], (200_000, 2)))
    assert 3.7 < certificate.level < 4
    assert certificate.volume == pytest.approx(
        16 * math.pi * (compute_energy(x).numpy() < certificate.level).mean(), rel=0.01
    )
    assert certificate.contains([[0.5, 0], [2 * math.pi, 0], [0, 3.9], [50, 0]]).tolist() == [
        True,
        False,
        False,
        False,
    ]


def test_a_jump_in_v_is_not_crossed():
    """V rises across the step, which its gradient does not show."""
    certificate = certify_quickly(
        make_system(lambda x: -x),
        lambda x: torch.where(sum_squares(x) < 0.25, sum_squares(x), sum_squares(x) - 0.2),
    )
    assert 0.2 < certificate.level < 0.25
    assert not certificate.contains([0.51, 0])


def test_where_the_plant_is_undefined_nothing_is_claimed():
    certificate = certify_quickly(make_system(lambda x: -x * (0.5 - x[..., :1]).sqrt()), sum_squares)
    assert 0.24 < certificate.level < 0.25


def test_clipping_and_a_nondifferentiable_point_at_the_equilibrium_are_bounded():
    """With inputs of at most 0.5, V stops decreasing where the input no longer makes up for the drift."""
    system = System(
        dynamics=lambda x, u: x + u + 0.2 * x.abs(),
        state_cost=sum_squares,
        input_cost=1,
        state_bounds=([-1], [1]),
        input_bounds=(-0.5, 0.5),
    )
    assert math.sqrt(certify_quickly(system, sum_squares, policy=lambda x: -3 * x).level) == pytest.approx(
        0.5 / 1.2, rel=1e-5
    )


@pytest.mark.parametrize(("gain", "is_limited"), [(0.5, False), (-3, True)])
def test_a_switching_policy_is_proven_on_both_sides(gain, is_limited):
    def compute_input(x):
        return compute_lqr_input(x) * torch.where(x[..., :1] > 0.5, 1 + gain, 1.0)

    smooth = certify_quickly(double_integrator(), compute_riccati_value, policy=compute_lqr_input)
    switching = certify_quickly(double_integrator(), compute_riccati_value, policy=compute_input)
    lowest_on_the_switch = 0.25 * 2 / math.sqrt(3)
    assert switching.level > 0.99 * lowest_on_the_switch
    assert (switching.level < 0.8 * smooth.level) == is_limited


def test_an_equilibrium_that_floats_cannot_represent_is_enclosed():
    root = math.sqrt(2)
    system = System(
        dynamics=lambda x: 2 - x * x, state_bounds=([0.5], [2]), equilibrium=(np.float32(root), 0)
    )
    certificate = certify_quickly(system, lambda x: sum_squares(x - root))
    assert certificate.proven
    assert abs(certificate.equilibrium[0] - root) <= certificate.equilibrium_error < 1e-9


def test_an_angle_is_followed_around_a_goal_at_pi():
    system = System(
        dynamics=lambda x: x.sin(), state_bounds=([-math.pi], [math.pi]), equilibrium=(math.pi, 0), angles=[0]
    )
    certificate = certify_quickly(system, lambda x: 1 + x[..., 0].cos())
    assert certificate.volume > 6.2
    assert certificate.contains([[3], [-3]]).all()


def test_a_policy_that_is_not_periodic_is_proven_as_the_simulator_calls_it():
    """Past π the policy gets an angle near −π, and drives the state away from the goal at 3."""
    system = make_system(lambda x, u: u, [1], state_cost=sum_squares, input_cost=1).replace(
        state_bounds=([2], [3.14160]), equilibrium=(3, 0), angles=[0]
    )
    certificate = certify_quickly(system, lambda x: 1 - (x[..., 0] - 3).cos(), policy=lambda x: 3 - x)
    assert certificate.contains([[3.14], [2.86], [3.1416]]).tolist() == [True, True, False]


def test_a_plateau_of_sign_is_a_third_value():
    """Above 0.5 the sign is 0, and the state grows. With a sign of ±1 it would decay."""
    certificate = certify_quickly(
        make_system(lambda x: x * (1 - 2 * (0.5 - x).relu().sign().square()), [1]), sum_squares
    )
    assert 0.24 < certificate.level <= 0.25


@pytest.mark.parametrize("threshold", [170, 200, 230])
def test_a_second_equilibrium_is_found_where_v_has_huge_intermediate_values(threshold):
    system = make_system(lambda x: x * ((x / threshold).square() - 1), [280])
    certificate = certify_quickly(system, lambda x: x[..., 0].cosh().log())
    assert 0.99 * threshold < certificate.level < threshold - math.log(2)


def test_a_timeout_is_unknown():
    certificate = certify_quickly(
        reversed_van_der_pol(), compute_textbook_value, level=2.3, region={"proof_seconds": 1e-9}
    )
    assert (certificate.status, certificate.level, certificate.volume) == ("unknown", 0, 0)
    assert "time" in certificate.reason


@pytest.mark.parametrize(
    ("lyapunov", "cause"),
    [
        (lambda x: sum_squares(x) * (3 + x[..., 0]).lgamma(), "lgamma"),
        (
            lambda x: sum_squares(x) * (1 + torch.from_numpy(x.detach().numpy() ** 2).sum(-1)),
            "leaves torch, by numpy",
        ),
    ],
)
def test_an_unsupported_operation_is_unknown(lyapunov, cause):
    certificate = certify_quickly(make_system(lambda x: -x), lyapunov)
    assert (certificate.status, certificate.level) == ("unknown", 0)
    assert cause in certificate.reason


@pytest.mark.slow
def test_a_float32_network_is_certified_and_trajectories_from_the_boundary_converge():
    torch.manual_seed(0)
    system = double_integrator(input_bounds=(-0.3, 0.3), state_bounds=([-3, -3], [3, 3]))
    network = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def compute_input(x):
        return compute_lqr_input(x) + 0.3 * (network(x) - network(torch.zeros_like(x)))

    certificate = certify_quickly(system, compute_riccati_value, policy=compute_input)
    trajectory = ctrl_rl.simulate(
        system, compute_input, torch.tensor(certificate.edge()).float(), 20, control_period=0.02
    )
    assert certificate.volume > 0.5
    assert certificate.contains(trajectory.states[1:].detach()).all()
    assert trajectory.states[-1].abs().max() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": double_integrator(diffusion=0.1, discount_rate=1)}, "diffusion"),
        ({"target": "Hopper-v5"}, "needs a plant's equations"),
        ({"target": make_system(lambda x: -x, [1] * 13)}, "up to 12 states"),
        ({"lyapunov": lambda x: x}, r"lyapunov returned shape"),
        ({"lyapunov": lambda x: np.square(x).sum(-1)}, "written with torch"),
        ({"policy": lambda x: x}, r"policy returned shape"),
        ({"target": make_system(lambda x, gain=1.0: -gain * x)}, "has no input"),
        ({"system": double_integrator()}, "system would not be used"),
        ({"algo": "ppo"}, "algo would not be used"),
        ({"level": -1}, "positive number"),
        ({"steps": 5}, "steps"),
        ({"lyapunov": None, "level": 1}, "level needs a given V"),
        ({"region": {"effort": 2}}, r"region\.effort would not be used"),
        ({"region.width": 8}, r"region\.width would not be used"),
        ({"compile": False}, "compile would not be used"),
        ({"seed": 1}, "seed would not be used"),
    ],
)
def test_bad_requests_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        ctrl_rl.certify(
            **{"target": double_integrator(), "lyapunov": compute_riccati_value, "policy": compute_lqr_input}
            | arguments
        )
