"""Default settings that several regulation tasks use."""

SMALL_DDPG = {
    "envs": 32,
    "hidden": [64, 64],
    "ddpg.updates_per_step": 0.25,
    "ddpg.critic_learning_rate": 3e-3,
    "ddpg.warmup_noise_scale": 0.3,
    "ddpg.polyak": 0.05,
    "ddpg.twin_critics": False,
    "ddpg.target_smoothing": False,
}
"""Few states and a cheap simulator: small networks, and more steps than updates."""

HJB_GRADIENT_LOSS = {"hjb.form": "slope", "hjb.fraction": 0.25}
NO_HJB = {"hjb.enabled": False}
"""Where `make exp-ablation` finds that the loss only costs time."""
