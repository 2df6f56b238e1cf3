description: >-
  Sixteen candidates for each arm of recovery.yaml, on seeds that it does not use. Plain and the method try
  the same ones. Returns within 5 of an arm's best count as tied, and the highest curve mean then decides.
seeds: [100, 101]
settings:
  task: double-pendulum-recovery
  compile: true
  evaluation: {episodes: 100, final_episodes: 1000}
arms:
  Φ-greedy:
    algo: lqr
    grid:
      lqr.input_weight: [0.3, 2]
      lqr.state_weights:  # cart, two hinges, then their rates
        - 1
        - [0.3, 1, 1, 1, 1, 1]
        - [1, 1, 1, 0.3, 1, 1]
        - [1, 5, 5, 1, 1, 1]
        - [1, 1, 1, 1, 3, 1]
        - [1, 1, 1, 1, 1, 0.3]
        - [0.5, 0.2, 1.6, 1.6, 1.9, 1.1]
        - [2.6, 4.2, 1.7, 0.3, 3.3, 0.45]
  PPO method: &ppo
    algo: ppo
    grid:
      ppo.horizon: [16, 32]
      ppo.learning_rate: [0.001, 0.003]
      ppo.critic_learning_rate: [0.0005, 0.003]
      ppo.noise_scale: [0.15, 0.3]
  PPO plain: {<<: *ppo, method: plain}
  DDPG method:
    algo: ddpg
    hjb: {enabled: true, weight: 0.03}
    evaluation.every: 3200
    grid: &ddpg_grid
      ddpg.twin_critics: [false, true]
      ddpg.learning_rate: [0.0003, 0.001]
      ddpg.residual_penalty: [0.003, 0.3]
      episode_steps: [15, 30]
  DDPG plain: {algo: ddpg, method: plain, hjb.enabled: false, evaluation.every: 3200, grid: *ddpg_grid}
