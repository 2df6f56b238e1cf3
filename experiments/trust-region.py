"""How well the surrogate predicts a step's gain, and how the trust-region methods use it."""

import numpy as np

from ctrl_rl import tabular
from ctrl_rl.tabular import Softmax, Surrogate, examples
from publishing import PredictionReport

MODEL_COUNT = 300
ITERATION_COUNT = 60
TOLERANCE = 1e-9


def measure_natural_steps(report, mdp, old_policy):
    surrogate = Surrogate(mdp, old_policy)
    lengths = np.logspace(-2, 0.5, 15)
    direction = tabular.natural_gradient(mdp, old_policy) * (1 - mdp.gamma)
    new_policies = [old_policy.moved(length * direction) for length in lengths]
    comparisons = [surrogate.compare(policy) for policy in new_policies]
    objectives = np.array([mdp.evaluate(policy).objective for policy in new_policies])
    gains = (1 - mdp.gamma) * (objectives - mdp.evaluate(old_policy).objective)
    axes_settings = {"xlabel": "length of the natural step", "xscale": "log", "yscale": "log"}

    report.add_panel("The surrogate's error, and its bounds", ylabel="|gain − surrogate|", **axes_settings)
    errors = np.abs(gains - [comparison.surrogate for comparison in comparisons])
    report.add_series(
        "exact remainder", lengths, [abs(comparison.remainder) for comparison in comparisons], errors
    )
    for bound in ("mean_bound", "max_bound", "kl_bound"):
        bounds = [getattr(comparison, bound) for comparison in comparisons]
        report.add_series(bound.replace("_", " "), lengths, bounds)
    report.add_row("gain of the longest step, by the identity", comparisons[-1].gain, float(gains[-1]))

    curvature = direction.ravel() @ tabular.fisher(mdp, old_policy) @ direction.ravel()
    predicted_kl = curvature * lengths**2 / 2
    measured_kl = [surrogate.kl(policy) for policy in new_policies]
    report.add_panel("The Fisher matrix predicts the divergence", ylabel="mean KL", **axes_settings)
    report.add_series("½ dᵀFd", lengths, predicted_kl, measured_kl)
    report.add_row("KL of the shortest step", float(predicted_kl[0]), measured_kl[0])


def measure_bound_tightness(report, generator):
    ratios = []
    for seed in range(MODEL_COUNT):
        mdp = examples.random_mdp(5, 2, 1, generator.uniform(0.1, 0.99), seed)
        old_policy = generator.dirichlet([1, 1], 5)
        new_policy = generator.dirichlet([1, 1], 5)
        comparison = Surrogate(mdp, old_policy).compare(new_policy)
        ratios.append(abs(comparison.remainder) / comparison.mean_bound)
    report.add_row(f"largest remainder ÷ bound, in {MODEL_COUNT} random MDPs", "at most 1", max(ratios))


def measure_exact_updates(report, mdp, initial_policy):
    optimum = mdp.start @ mdp.solve(TOLERANCE).values
    report.add_panel(
        "Exact updates", xlabel="iterations", ylabel="optimality gap", yscale="log", ylim=(1e-6, 5)
    )
    for label, update_policy in (
        ("gradient, step 10", lambda policy: policy.moved(10 * tabular.policy_gradient(mdp, policy))),
        ("natural gradient, KL 0.01", lambda policy: tabular.natural_gradient_step(mdp, policy)),
        ("TRPO, KL 0.01", lambda policy: tabular.trpo_step(mdp, policy)),
        ("PPO, clip 0.2", lambda policy: tabular.ppo_step(mdp, policy, learning_rate=10)),
    ):
        policy = initial_policy
        gaps = []
        for _ in range(ITERATION_COUNT):
            policy = update_policy(policy)
            gaps.append(optimum - mdp.evaluate(policy).objective)
        report.add_series(label, range(1, ITERATION_COUNT + 1), measured=gaps)
        if "TRPO" in label:
            regression_count = int(np.count_nonzero(np.diff(gaps) > TOLERANCE))
            report.add_row(
                "TRPO steps that lower the objective, with a logit for each pair", 0, regression_count
            )


def main():
    report = PredictionReport()
    generator = np.random.default_rng(0)
    mdp = examples.random_mdp(20, 4, 2)
    policy = Softmax(generator.normal(size=mdp.shape))
    measure_natural_steps(report, mdp, policy)
    measure_bound_tightness(report, generator)
    measure_exact_updates(report, mdp, policy)
    report.publish(
        "trust-region", "Everything is exact: a measurement here is a direct evaluation of the new policy."
    )


if __name__ == "__main__":
    main()
