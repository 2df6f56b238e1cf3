"""An env, a Φ and a loss term of your own."""

import gymnasium
import numpy as np


class Puck(gymnasium.Env):
    """Push a puck to the origin, and keep it there."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-2, 2, (1,))
    dt = 0.1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2)
        return self.state, {}

    def step(self, action):
        position, speed = self.state
        speed += self.dt * (action[0] - 0.3 * speed)
        self.state = np.array([position + self.dt * speed, speed])
        return self.state, -(position**2), False, False, {}


def make():
    return gymnasium.wrappers.TimeLimit(Puck(), 30)


def phi(observation):
    position, speed = observation.unbind(-1)
    return (position + 0.4 * speed) ** 2 + 0.05 * speed**2


def effort(agent, batch):
    return agent.config.options["effort"] * agent.policy(batch.observation).square().mean()
