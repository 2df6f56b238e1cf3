# The method has each task's own defaults, with the HJB loss always on. The other arms list where they differ.
# `ARGS=--tune` tries the method, plain and "no HJB" on each point of `grid`, and shaping on each of `weights`.
# The highest mean return decides. Plain gets more steps wherever it needs them to pass Φ-greedy.
double-pendulum-recovery:  # its grids are in recovery-tuning.yaml
  settings: {}
  Φ-greedy: {lqr: {input_weight: 0.3, state_weights: [2.6, 4.2, 1.7, 0.3, 3.3, 0.45]}}
  ppo:
    method: {}
    no HJB: {}
    plain: {ppo: {horizon: 16, noise_scale: 0.3}}
    shaping: 10
    grid: {}
    weights: [10, 50]
  ddpg:
    method: {}
    no HJB: {}
    plain: {ddpg: {twin_critics: true, residual_penalty: 0.003}}
    shaping: 10
    grid: {}
    weights: [10, 50]

Reacher-v5:
  settings: {evaluation: {episodes: 100, final_episodes: 1000}}
  ppo:
    method: {}
    no HJB: {}
    plain: {steps: 1_536_000, ppo: {minibatch: 512, gae_lambda: 0.9}}
    shaping: 2.5
    grid: {ppo.learning_rate: [0.0005, 0.001], ppo.noise_scale: [0.1, 0.2]}
    weights: [0.5, 2.5]
  ddpg:
    method: {}
    no HJB: {}
    plain: {steps: 160_000, ddpg: {learning_rate: 0.0003, noise_scale: 0.1}}
    shaping: 0.5
    grid: {ddpg.learning_rate: [0.0003, 0.001], ddpg.noise_scale: [0.1, 0.2]}
    weights: [0.5, 2.5]

cartpole-mujoco:
  nominal: cartpole
  settings: {evaluation: {episodes: 50, final_episodes: 500}}
  ppo:
    method: {}
    no HJB: {ppo.gae_lambda: 0.9}
    plain: {steps: 1_500_000, ppo.horizon: 64}
    shaping: 10
    grid: {ppo.learning_rate: [0.001, 0.003], ppo.gae_lambda: [0.9, 0.95]}
    weights: [2, 10]
  ddpg:
    method: {}
    no HJB: {ddpg.noise_scale: 0.4}
    plain: {steps: 128_000, ddpg: {polyak: 0.05, noise_scale: 0.4}}
    shaping: 2
    grid: {ddpg.polyak: [0.05, 0.1], ddpg.noise_scale: [0.25, 0.4]}
    weights: [2, 10]

quadrotor-payload:
  nominal: quadrotor
  settings: {evaluation: {episodes: 50, final_episodes: 500}}
  ppo:
    method: {}
    no HJB: {ppo: {gae_lambda: 0.8, epochs: 10, learning_rate: 0.001, clip: 0.5}}
    plain: {steps: 307_200, ppo: {horizon: 16, epochs: 10, gae_lambda: 0.8, learning_rate: 0.001}}
    shaping: 5
    grid: {ppo.learning_rate: [0.001, 0.003], ppo.clip: [0.2, 0.5]}
    weights: [1, 5]
  ddpg:
    method: {}
    no HJB: {}
    plain: {steps: 128_000, gamma: 0.97, ddpg: {polyak: 0.1, noise_scale: 0.25}}
    shaping: 1
    grid: {gamma: [0.95, 0.97], ddpg.noise_scale: [0.15, 0.25]}
    weights: [1, 5]
