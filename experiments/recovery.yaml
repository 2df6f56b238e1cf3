description: >-
  The method, plain learning and the Φ-greedy controller alone, on a double pendulum that starts far from
  upright. Each arm has its best settings from recovery-tuning.yaml; the method's are the task's defaults.
seeds: [10, 11, 12, 13]
settings:
  task: double-pendulum-recovery
  compile: true
  evaluation: {episodes: 200, final_episodes: 2000}
arms:
  DDPG method: {algo: ddpg}
  PPO method: {algo: ppo}
  DDPG plain: {algo: ddpg, method: plain, ddpg: {twin_critics: true, residual_penalty: 0.003}}
  PPO plain: {algo: ppo, method: plain, ppo: {horizon: 16, noise_scale: 0.3}}
  Φ-greedy: {algo: lqr, lqr: {input_weight: 0.3, state_weights: [2.6, 4.2, 1.7, 0.3, 3.3, 0.45]}}
comparisons:
  - {arm: PPO method, rival: PPO plain, floor: Φ-greedy}
  - {arm: DDPG method, rival: DDPG plain, floor: Φ-greedy}
