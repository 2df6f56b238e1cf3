"""The built-in algorithms. To add one, write its class and list it here."""

from collections.abc import Mapping

from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.rl.lqr import LQR
from ctrl_rl.rl.off_policy.ddpg import DDPG
from ctrl_rl.rl.on_policy.a2c import A2C
from ctrl_rl.rl.on_policy.npg import NPG
from ctrl_rl.rl.on_policy.ppo import PPO
from ctrl_rl.rl.on_policy.reinforce import Reinforce
from ctrl_rl.rl.on_policy.trpo import TRPO

ALGORITHMS: Mapping[str, type[Algorithm]] = {
    "ppo": PPO,
    "ddpg": DDPG,
    "trpo": TRPO,
    "npg": NPG,
    "a2c": A2C,
    "reinforce": Reinforce,
    "lqr": LQR,
}
"""Algorithm classes by the value of the setting `algo`."""
