"""What baselines, GAE's λ and increment rewards do to the variance of returns and of gradients."""

import numpy as np

from ctrl_rl import tabular
from ctrl_rl.tabular import Softmax, examples, rewards
from publishing import PredictionReport

EPISODE_COUNT = 60_000
MAX_STEPS = 80
AR1_TRAJECTORY_COUNT = 4000
AR1_STEP_COUNT = 700
AR1_GAMMA = 0.99


def sample_episodes(mdp, policy):
    """Start from the occupancy, so that the first step of each episode is one sample of the gradient."""
    return mdp.replace(start=mdp.occupancy(policy).sum(1)).sample(policy, EPISODE_COUNT, MAX_STEPS)


def compute_gradient_samples(policy, episodes, weights):
    """Return each episode's first score function times its weight, shape (episodes, parameters)."""
    scores = policy.scores()[episodes.states[0], episodes.actions[0]]
    return weights[:, None] * scores / (1 - episodes.gamma)


def compute_signal_to_noise(samples):
    """The squared mean is corrected for its sampling error."""
    variance = samples.var(0).sum()
    squared_mean = (samples.mean(0) ** 2).sum() - variance / len(samples)
    return float(squared_mean / variance)


def compute_total_variance(occupancy, moments):
    second_moment = (occupancy * (moments.variance + moments.mean**2)).sum()
    return float(second_moment - (occupancy * moments.mean).sum() ** 2)


def measure_baselines(report, mdp, policy, episodes):
    moments = mdp.return_moments(policy)
    returns = episodes.returns()[0]
    scales = np.linspace(0, 1.5, 16)
    unit_index = int(np.abs(scales - 1).argmin())
    report.add_panel(
        "Baselines", xlabel="scale of the baseline", ylabel="the gradient's variance", yscale="log"
    )
    baselines = {
        "V": mdp.evaluate(policy).values,
        "the optimal baseline": tabular.optimal_baseline(mdp, policy),
    }
    for label, baseline in baselines.items():
        predicted = []
        measured = []
        for scale in scales:
            predicted.append(tabular.gradient_noise(mdp, policy, moments, scale * baseline).variance)
            samples = compute_gradient_samples(
                policy, episodes, returns - scale * baseline[episodes.states[0]]
            )
            measured.append(float(samples.var(0).sum()))
        report.add_series(label, scales, predicted, measured)
        report.add_row(f"gradient's variance, with {label}", predicted[unit_index], measured[unit_index])
    report.add_row("gradient's variance, with no baseline", predicted[0], measured[0])


def measure_gae(report, mdp, policy, episodes, generator):
    occupancy = mdp.occupancy(policy)
    values = mdp.evaluate(policy).values
    exact_gradient = tabular.policy_gradient(mdp, policy).ravel()
    lambdas = np.linspace(0, 1, 11)
    middle_index = len(lambdas) // 2
    critics = {"true V": values, "V with errors": values + generator.normal(0, 0.3, mdp.states)}
    # By critic, a (predicted, measured) pair for each λ.
    variances = {label: [] for label in critics}
    signal_to_noise = {label: [] for label in critics}
    biases = {label: [] for label in critics}
    for label, critic in critics.items():
        for gae_lambda in lambdas:
            moments = tabular.gae_moments(mdp, policy, critic, gae_lambda)
            noise = tabular.gradient_noise(mdp, policy, moments)
            advantages = episodes.advantages(critic, gae_lambda)[0]
            samples = compute_gradient_samples(policy, episodes, advantages)
            variances[label].append((compute_total_variance(occupancy, moments), advantages.var()))
            signal_to_noise[label].append((noise.signal_to_noise, compute_signal_to_noise(samples)))
            predicted_bias = np.linalg.norm(noise.mean.ravel() - exact_gradient)
            biases[label].append((predicted_bias, np.linalg.norm(samples.mean(0) - exact_gradient)))
        report.add_row(f"signal-to-noise with {label}, λ = 0.5", *signal_to_noise[label][middle_index])
    for title, y_label, pairs_by_critic in (
        ("GAE: the advantage's variance", "variance", variances),
        ("GAE: the gradient's signal-to-noise", "‖mean‖² ÷ variance", signal_to_noise),
        ("GAE: the gradient's bias", "‖mean − ∇J‖", biases),
    ):
        report.add_panel(title, xlabel="λ", ylabel=y_label)
        for label, pairs in pairs_by_critic.items():
            predicted, measured = zip(*pairs, strict=True)
            report.add_series(label, lambdas, predicted, measured)


def measure_return_variance(report, generator):
    correlations = np.linspace(0, 0.9, 10)
    discounts = AR1_GAMMA ** np.arange(AR1_STEP_COUNT)
    measured = {"level": [], "increment": []}
    for correlation in correlations:
        process = tabular.ar1(0, correlation, (1 - correlation**2) ** 0.5)
        initial_errors = generator.normal(size=AR1_TRAJECTORY_COUNT)
        errors = process.sample(initial_errors, AR1_TRAJECTORY_COUNT, AR1_STEP_COUNT, generator)
        for name, step_rewards in (("level", -errors[1:]), ("increment", -np.diff(errors, axis=0))):
            measured[name].append(float((discounts @ step_rewards).var()))
    report.add_panel(
        f"Level and increment rewards, γ = {AR1_GAMMA}",
        xlabel="the error's correlation",
        ylabel="the return's variance",
        yscale="log",
    )
    for name, formula in (
        ("level", tabular.return_variance),
        ("increment", tabular.increment_return_variance),
    ):
        predicted = [formula(1, AR1_GAMMA, correlation) for correlation in correlations]
        report.add_series(name, correlations, predicted, measured[name])
        report.add_row(
            f"return's variance, {name} reward, no correlation", formula(1, AR1_GAMMA), measured[name][0]
        )


def measure_increment_signal(report, base_mdp, policy, generator):
    phi = 3 * generator.random(base_mdp.states)
    scales = np.linspace(0, 1, 11)
    report.add_panel(
        "With a baseline, increments add no signal",
        xlabel="scale of V as baseline",
        ylabel="the gradient's signal-to-noise",
        yscale="log",
    )
    for name, set_reward in (
        ("level", rewards.with_level_reward),
        ("increment", rewards.with_increment_reward),
    ):
        mdp = set_reward(base_mdp, phi)
        episodes = sample_episodes(mdp, policy)
        moments = mdp.return_moments(policy)
        values = mdp.evaluate(policy).values
        returns = episodes.returns()[0]
        predicted = []
        measured = []
        for scale in scales:
            predicted.append(tabular.gradient_noise(mdp, policy, moments, scale * values).signal_to_noise)
            samples = compute_gradient_samples(policy, episodes, returns - scale * values[episodes.states[0]])
            measured.append(compute_signal_to_noise(samples))
        report.add_series(name, scales, predicted, measured)
        for index, label in ((0, "no baseline"), (-1, "V as baseline")):
            report.add_row(f"signal-to-noise, {name} reward, {label}", predicted[index], measured[index])


def main():
    report = PredictionReport()
    generator = np.random.default_rng(0)
    mdp = examples.random_mdp(8, 3, 3, gamma=0.9)
    policy = Softmax(generator.normal(size=mdp.shape))
    episodes = sample_episodes(mdp, policy)
    measure_baselines(report, mdp, policy, episodes)
    measure_gae(report, mdp, policy, episodes, generator)
    measure_return_variance(report, generator)
    measure_increment_signal(report, mdp, policy, generator)
    report.publish(
        "variance",
        f"From {EPISODE_COUNT:,} episodes of a random MDP with 8 states, and {AR1_TRAJECTORY_COUNT:,} AR(1) "
        "trajectories.",
    )


if __name__ == "__main__":
    main()
