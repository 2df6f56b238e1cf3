"""The forms of the policy gradient: each is unbiased, and dropping γᵗ is not."""

from dataclasses import replace

import numpy as np

from ctrl_rl import tabular
from ctrl_rl.tabular import Softmax, examples
from ctrl_rl.tabular.estimators import sum_weighted_scores
from publishing import PredictionReport

EPISODE_COUNT = 40_000
MAX_STEPS = 60
ITERATION_COUNT = 400
PLOT_INTERVAL = 10
ACTOR_LEARNING_RATE = 0.5


def sample_estimators(mdp, policy, episodes):
    """Return each estimator's gradient for each episode."""
    evaluation = mdp.evaluate(policy)
    return {
        "REINFORCE": tabular.sampled_gradients(episodes, policy, "reinforce"),
        "reward to go": tabular.sampled_gradients(episodes, policy),
        "with V as baseline": tabular.sampled_gradients(episodes, policy, baseline=evaluation.values),
        "Q": tabular.sampled_gradients(episodes, policy, "critic", critic=evaluation.action_values),
        "A": tabular.sampled_gradients(episodes, policy, "critic", critic=evaluation.advantages),
    }


def measure_bias(report, mdp, policy, episodes, advantage_samples):
    exact = tabular.policy_gradient(mdp, policy).ravel()
    numerical = tabular.finite_differences(lambda theta: mdp.evaluate(Softmax(theta)).objective, policy.theta)
    advantages = mdp.evaluate(policy).advantages[episodes.states[:-1], episodes.actions]
    undiscounted = sum_weighted_scores(replace(episodes, gamma=1.0), policy, advantages).mean(0)
    rescaled = undiscounted / MAX_STEPS / (1 - mdp.gamma)
    report.add_panel("The gradient, weight by weight", xlabel="exact", ylabel="estimated")
    report.add_series("finite differences", exact, exact, numerical.ravel())
    report.add_series("A form", exact, measured=advantage_samples.mean(0).ravel())
    report.add_series("A form without γᵗ, rescaled", exact, measured=rescaled.ravel())
    report.add_row("error of finite differences", 0, float(np.linalg.norm(numerical.ravel() - exact)))


def measure_sampling_error(report, exact, samples_by_estimator):
    report.add_panel("Errors fall as 1/√n", xlabel="episodes", ylabel="RMS error", xscale="log", yscale="log")
    batch_sizes = np.array([1, 4, 20, 100, 400, 2000])
    for label, samples in samples_by_estimator.items():
        standard_deviation = np.sqrt(samples.var(0).sum())
        errors = []
        for batch_size in batch_sizes:
            batch_means = samples.reshape(-1, batch_size, exact.size).mean(1)
            errors.append(np.sqrt(((batch_means - exact.ravel()) ** 2).sum(1).mean()))
        report.add_series(label, batch_sizes, standard_deviation / np.sqrt(batch_sizes), errors)
        report.add_row(
            f"{label}: error of the mean",
            float(standard_deviation / EPISODE_COUNT**0.5),
            float(np.linalg.norm(samples.mean(0) - exact)),
        )


def measure_importance_sampling(report, mdp, policy, episodes):
    gradient = tabular.policy_gradient(mdp, policy)
    distances = np.linspace(0, 1, 11)
    targets = [policy.moved(distance * gradient / np.linalg.norm(gradient)) for distance in distances]
    exact = [mdp.evaluate(target).objective for target in targets]
    sampled = [
        tabular.importance_sampled_returns(episodes, policy, target, per_decision=True).mean()
        for target in targets
    ]
    report.add_panel("Importance sampling along the gradient", xlabel="distance in θ", ylabel="objective")
    report.add_series("per decision", distances, exact, sampled)


def measure_actor_critic(report, mdp, policy):
    exact_policies = [policy]
    for _ in range(ITERATION_COUNT):
        gradient = tabular.policy_gradient(mdp, exact_policies[-1])
        exact_policies.append(exact_policies[-1].moved(ACTOR_LEARNING_RATE * gradient))
    result = tabular.actor_critic(
        mdp, policy, ITERATION_COUNT, steps=MAX_STEPS, actor_rate=ACTOR_LEARNING_RATE
    )
    learned_policies = [policy, *result[0]]
    iterations = range(0, ITERATION_COUNT + 1, PLOT_INTERVAL)
    exact = [mdp.evaluate(exact_policies[iteration]).objective for iteration in iterations]
    learned = [mdp.evaluate(learned_policies[iteration]).objective for iteration in iterations]
    report.add_panel("Actor-critic follows exact ascent", xlabel="iterations", ylabel="objective")
    report.add_series("objective", iterations, exact, learned)
    report.add_row(f"objective after {ITERATION_COUNT} iterations", exact[-1], learned[-1])


def main():
    report = PredictionReport()
    mdp = examples.random_mdp(6, 3, 2, gamma=0.8).replace(start=0)
    policy = Softmax(np.random.default_rng(0).normal(size=mdp.shape))
    episodes = mdp.sample(policy, EPISODE_COUNT, MAX_STEPS)
    samples_by_estimator = sample_estimators(mdp, policy, episodes)
    measure_bias(report, mdp, policy, episodes, samples_by_estimator["A"])
    measure_sampling_error(report, tabular.policy_gradient(mdp, policy), samples_by_estimator)
    measure_importance_sampling(report, mdp, policy, episodes)
    measure_actor_critic(report, mdp, policy)
    report.publish(
        "policy-gradient", f"From {EPISODE_COUNT:,} episodes of a random MDP with 6 states and γ = 0.8."
    )


if __name__ == "__main__":
    main()
