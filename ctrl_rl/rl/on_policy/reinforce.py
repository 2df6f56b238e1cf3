"""REINFORCE: the policy gradient on sampled returns, with the critic as a baseline."""

from ctrl_rl.rl.on_policy.a2c import A2C


class Reinforce(A2C):
    """With λ = 1 the advantage is the return minus V. It bootstraps from V only at the end of a rollout."""

    defaults = {"envs": 16, "ppo": {"horizon": 256, "gae_lambda": 1, "epochs": 2, "learning_rate": 5e-3}}
