"""The components of learners, each against an independent implementation or a closed form."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from ctrl_rl.nn.adam import Adam
from ctrl_rl.nn.distributions import DiagonalGaussian, ExplorationNoise
from ctrl_rl.nn.normalization import RunningNormalizer
from ctrl_rl.numerics import compute_clipped_surrogate, compute_gae
from ctrl_rl.rl.buffers import ReplayBuffer
from ctrl_rl.rl.losses.hjb_residual import average_over_actions
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.transitions import Transitions
from fixtures import Clock, make_trainer, run_training_steps

WIDTH = Transitions.width(observation_size=1, action_size=1)
seeds = st.integers(0, 2**31)


def make_replay_buffer(capacity):
    return ReplayBuffer(capacity, observation_size=1, action_size=1, device=torch.device("cpu"))


@given(seeds, st.integers(1, 20), st.floats(0.1, 1), st.floats(0, 1))
def test_gae_equals_its_recursion(seed, horizon, gamma, lam):
    torch.manual_seed(seed)
    rollout = Transitions(torch.randn(horizon, 3, WIDTH), 1)
    rollout.ended.copy_(torch.rand(horizon, 3) < 0.3)
    rollout.terminated.copy_(rollout.ended * (torch.rand(horizon, 3) < 0.5))
    value, next_value = torch.randn(2, horizon, 3)
    expected = torch.zeros(horizon + 1, 3)
    for time in reversed(range(horizon)):
        for env in range(3):
            step = rollout[time, env]
            bootstrap = 0 if step.terminated else gamma * next_value[time, env]
            trace = 0 if step.ended else gamma * lam * expected[time + 1, env]
            expected[time, env] = step.reward + bootstrap - value[time, env] + trace
    actual = compute_gae(rollout.reward, value, next_value, rollout.terminated, rollout.ended, gamma, lam)
    torch.testing.assert_close(actual, expected[:-1])


def test_the_surrogate_clips_improvements_but_not_losses():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5])
    advantage = torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert compute_clipped_surrogate(ratio, advantage, 0.2).tolist() == pytest.approx([1.2, -1.5, 0.5, -0.8])


def test_the_gaussian_has_the_density_and_kl_divergence_of_torchs():
    torch.manual_seed(0)
    old_mean, mean, noise = torch.randn(3, 5, 2)
    old_log_std = torch.randn(2)
    distribution = DiagonalGaussian(2, initial_std=1.0).requires_grad_(False)
    distribution.log_std.normal_()
    reference = Normal(mean, distribution.log_std.exp())

    sample = distribution.compute_sample(mean, noise)
    expected_log_prob = reference.log_prob(sample).sum(-1) + math.log(math.tau)
    torch.testing.assert_close(distribution.compute_log_prob(mean, sample), expected_log_prob)
    torch.testing.assert_close(distribution.compute_log_prob_of_noise(noise), expected_log_prob)
    expected_kl = kl_divergence(Normal(old_mean, old_log_std.exp()), reference).sum(-1).mean()
    torch.testing.assert_close(distribution.compute_kl(old_mean, old_log_std, mean), expected_kl)


def test_adam_matches_torchs_with_clipping():
    torch.manual_seed(0)
    actual = torch.nn.Linear(4, 3)
    expected = copy.deepcopy(actual)
    inputs = torch.randn(9, 4)
    adam = Adam(actual.parameters(), 0.01, max_norm=0.5)
    reference = torch.optim.Adam(expected.parameters(), 0.01)
    for _ in range(30):
        adam.minimize(actual(inputs).square().mean())
        reference.zero_grad()
        expected(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_nan_gradient_changes_no_weight_and_is_recorded():
    weight = torch.nn.Parameter(torch.ones(2))
    adam = Adam([weight], 0.1, 1.0)
    adam.minimize((weight - 1).square().sum().sqrt())
    assert weight.tolist() == [1, 1]
    adam.minimize(weight.sum())
    assert adam.loss.isnan()
    assert weight.isfinite().all()


@given(seeds, st.lists(st.integers(1, 30), min_size=2, max_size=5))
def test_the_normalizer_has_the_moments_of_all_its_batches(seed, batch_sizes):
    torch.manual_seed(seed)
    normalizer = RunningNormalizer(2)
    data = 1e4 + torch.randn(sum(batch_sizes), 2)
    for batch in data.split(batch_sizes):
        normalizer.update(batch)
    expected = torch.stack([data.double().mean(0), data.double().var(0, correction=0)])
    torch.testing.assert_close(normalizer.moments, expected)


def test_ou_noise_has_unit_variance_and_its_correlation_time_within_an_episode():
    torch.manual_seed(0)
    noise = ExplorationNoise(20_000, 1, correlation_steps=5)
    samples = []
    for ended in (0.0, 1.0, 0.0):
        samples.append(noise(torch.randn(20_000, 1))[:, 0].clone())
        noise.reset_envs(torch.full((20_000,), ended))
    covariance = torch.stack(samples).cov()
    assert covariance.diag().tolist() == pytest.approx([1, 1, 1], abs=0.04)
    assert [covariance[0, 1], covariance[1, 2]] == pytest.approx([math.exp(-1 / 5), 0], abs=0.03)


def test_replay_samples_only_its_latest_transitions():
    replay = make_replay_buffer(6)
    generator = torch.Generator().manual_seed(0)
    for count in range(0, 12, 2):
        replay.add(Transitions(torch.arange(count, count + 2.0)[:, None].expand(2, WIDTH), 1), count)
        sampled = replay.stored[replay.sample_indices(300, generator)].reward
        assert set(sampled.tolist()) == set(range(max(0, count - 4), count + 2))


@pytest.mark.parametrize("added_count", [4, 6, 10])
def test_favoring_recent_transitions_gives_probabilities_that_are_linear_in_age(added_count):
    replay = make_replay_buffer(6)
    for count in range(added_count):
        replay.add(Transitions(torch.full((1, WIDTH), float(count)), 1), count)
    indices = replay.sample_indices(50_000, torch.Generator().manual_seed(0), favor_recent=True)
    size = min(added_count, 6)
    frequencies = torch.bincount(replay.stored[indices].reward.long() - (added_count - size)) / len(indices)
    assert frequencies.tolist() == pytest.approx([(2 * rank + 1) / size**2 for rank in range(size)], abs=0.01)


@given(seeds, st.integers(1, 14), st.integers(1, 6))
def test_an_n_step_return_stops_at_an_episodes_end_and_at_the_newest_step(seed, ticks, steps):
    history = Transitions(torch.randn(ticks, 2, WIDTH, generator=torch.Generator().manual_seed(seed)), 1)
    history.terminated.copy_(history.terminated > 1)
    history.ended.copy_((history.ended > 1) | (history.terminated > 0))
    replay = make_replay_buffer(10)
    for tick in range(ticks):
        replay.add(history[tick], 2 * tick)
    for tick in range(max(0, ticks - 5), ticks):
        trajectory = history[tick : tick + steps, 1]
        trajectory = trajectory[: [*trajectory.ended.tolist(), 1].index(1) + 1]
        indices = torch.tensor([(2 * tick + 1) % 10])
        actual = replay.compute_n_step_return(indices, steps, 2, torch.tensor(0.9))
        expected_rewards = trajectory.reward @ 0.9 ** torch.arange(len(trajectory))
        expected_discount = 0.9 ** len(trajectory) * (1 - trajectory.terminated[-1].item())
        assert torch.equal(replay.stored[actual.last_indices].rows[0], trajectory.rows[-1])
        assert actual.rewards.item() == pytest.approx(expected_rewards.item(), abs=1e-5)
        assert actual.discount.item() == pytest.approx(expected_discount)


def test_an_n_step_return_stops_at_the_reset_of_a_resumed_env():
    trainer = make_trainer(Clock, algo="ddpg", steps=256)
    agent = run_training_steps(trainer, 2)
    agent.truncate_episodes(2)
    trainer.step(2)
    rewards = agent.replay.compute_n_step_return(torch.arange(8), 3, 8, torch.ones(())).rewards
    assert torch.equal(rewards, torch.full((8,), 2.0))


def test_averaging_over_actions_recovers_the_expected_outcome():
    torch.manual_seed(0)
    batch = Transitions(torch.randn(50_000, WIDTH), 1)
    noise = torch.randn(50_000, 1)
    x = batch.observation
    batch.next_observation.copy_(0.9 * x + 2 * noise)
    batch.reward.copy_((x - noise.square())[:, 0])
    averaged = average_over_actions(make_task("scalar-cubic"), batch, noise, torch.zeros_like(noise))
    assert (averaged.next_observation - 0.9 * x).std() < 0.05
    assert (averaged.reward - (x[:, 0] - 1)).square().mean().sqrt() < 0.1
