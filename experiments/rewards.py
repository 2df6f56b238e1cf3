"""The rewards that Φ offers, under PPO with no base action: their noise, and the final score."""

import argparse
from contextlib import closing

import torch

from ctrl_rl.numerics import compute_gae
from ctrl_rl.runs.report import Table
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.statistics import compute_mean_and_margin
from ctrl_rl.tasks.transitions import Transitions
from ctrl_rl.workflows.job import isolate_torch_settings, resolve_job
from ctrl_rl.workflows.trainer import Trainer
from publishing import plot_learning_curves, publish_report, run_design, save_to_docs, select_tables

SEEDS = [20, 21, 22, 23, 24]
SHARED_SETTINGS = {
    "method": "plain",
    "compile": True,
    "evaluation.episodes": 100,
    "evaluation.final_episodes": 1000,
}
TASKS = {
    "Reacher-v5": {"ppo.learning_rate": 1e-3, "ppo.gae_lambda": 0.9},
    "double-pendulum-recovery": {"ppo.horizon": 16, "ppo.noise_scale": 0.3},
}
SHAPING_WEIGHTS = {"Reacher-v5": 2.5, "double-pendulum-recovery": 50}
FITTING_ROLLOUTS = 15
MEASURED_ROLLOUTS = 30
NOTE = (
    "At the untrained policy, with each arm's critic fitted to it. Variances are in units of the step "
    "reward's mean square. SNR is the squared mean of one rollout's policy gradient over its variance: bare "
    "from discounted returns, and otherwise from GAE. The cosine is to the mean gradient under the task's "
    "own reward. ± is half of Student's 95% interval over seeds."
)


def make_arms(task):
    increment = {"reward.increment": True}
    increment_with_phi = increment | {"lyapunov.critic": True}
    arms = {
        "task reward": {},
        "action penalty": {"reward.action_penalty": 1.0},
        "shaping": {"reward.shaping": SHAPING_WEIGHTS[task]},
        "increment": increment,
        "increment, Φ + f": increment_with_phi,
        "increment, Φ + f, unbounded": increment_with_phi | {"reward.bounded": False},
        "increment, Φ + f, action penalty": increment_with_phi | {"reward.action_penalty": 1.0},
        "increment, Φ − TΦ": increment | {"reward.kernel": True},
    }
    return {
        name: SHARED_SETTINGS | {"task": task} | TASKS[task] | settings for name, settings in arms.items()
    }


def compute_signal_to_noise(gradients):
    noise = gradients.var(0).sum()
    return float(gradients.mean(0).square().sum() / noise - 1 / len(gradients))


def measure_gradient_noise(settings):
    """Return the noise statistics by column, and the mean policy gradient."""
    trainer = Trainer(resolve_job(settings | {"threads": 1, "steps": 10**9}), Run("unused"), 0)
    agent = trainer.agent
    gamma = trainer.config.gamma
    rollout_records = []

    def record_gradients(minibatches, old_log_prob, advantage):
        """Replace the actor's update, so that the policy stays the same."""
        batch = Transitions(agent.rollout.rows.clone(), trainer.vec_env.observation.shape[1])
        with torch.no_grad():
            value = agent.value(batch.observation)
            next_value = agent.value(batch.next_observation)
        critic_error = compute_gae(
            batch.reward, value, next_value, batch.terminated, batch.ended, gamma, 1.0
        ).flatten()
        returns = critic_error + value.flatten()
        log_prob = agent.compute_log_prob(slice(None))
        parameter_gradients = [
            torch.autograd.grad(log_prob, agent.actor_parameters, weights, retain_graph=True)
            for weights in (returns, advantage)
        ]
        flat_gradients = [torch.cat([part.flatten() for part in parts]) for parts in parameter_gradients]
        rollout_records.append((batch.reward.flatten(), returns, critic_error, *flat_gradients))

    agent.update_actor = record_gradients
    with closing(trainer.vec_env):
        for tick in range((FITTING_ROLLOUTS + MEASURED_ROLLOUTS) * trainer.config.ppo.horizon):
            trainer.step(tick)
    rewards, returns, critic_errors, return_gradients, gradients = map(
        torch.stack, zip(*rollout_records[FITTING_ROLLOUTS:], strict=True)
    )
    statistics = {
        "return variance": float(returns.var() / rewards.square().mean()),
        "about the critic": float(critic_errors.var() / rewards.square().mean()),
        "bare SNR": compute_signal_to_noise(return_gradients),
        "SNR": compute_signal_to_noise(gradients),
    }
    return statistics, gradients.mean(0)


def generate_noise_rows(task, seeds):
    reference_gradients = None
    for name, settings in make_arms(task).items():
        with isolate_torch_settings():
            statistics, mean_gradients = zip(
                *(measure_gradient_noise(settings | {"seed": seed}) for seed in seeds), strict=True
            )
        reference_gradients = reference_gradients or mean_gradients
        columns = {key: [seed_statistics[key] for seed_statistics in statistics] for key in statistics[0]}
        columns["cosine"] = torch.cosine_similarity(
            torch.stack(mean_gradients), torch.stack(reference_gradients)
        ).numpy()
        row = {"task": task, "arm": name}
        for key, samples in columns.items():
            mean, margin = compute_mean_and_margin(samples)
            row[key] = float(mean)
            row[f"{key} ±"] = float(margin)
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Reacher alone, with two seeds")
    is_quick = parser.parse_args().quick
    name = "rewards-quick" if is_quick else "rewards"
    tasks = ["Reacher-v5"] if is_quick else TASKS
    seeds = SEEDS[:2] if is_quick else SEEDS
    arms = {f"{task} {arm}": settings for task in tasks for arm, settings in make_arms(task).items()}
    results = run_design(name, {"description": __doc__, "seeds": seeds, "arms": arms})
    rows = [row for task in tasks for row in generate_noise_rows(task, seeds)]
    publish_report(f"runs/{name}/noise.html", rows, NOTE, [])
    if not is_quick:
        panels = {task: {arm: results.runs[f"{task} {arm}"] for arm in make_arms(task)} for task in tasks}
        tables = [*select_tables(results, "Scores"), Table("Noise", rows)]
        save_to_docs(name, tables, [plot_learning_curves("Curves", panels, column_count=2)])


if __name__ == "__main__":
    main()
