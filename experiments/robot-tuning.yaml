description: >-
  Candidates for each arm of robot.yaml, on seeds that it does not use. The highest mean success decides, and
  then the return. The two learners have the same eight; LQR, which costs little, has ninety.
seeds: [100, 101]
settings: {task: quadrotor-mujoco, compile: true}
arms:
  method:
    grid: &grid
      ppo.noise_scale: [0.5, 1.2]
      ppo.learning_rate: [0.00025, 0.0006]
      episode_steps: [50, 100]
  plain:
    method: plain
    grid: *grid
  lqr:
    algo: lqr
    grid:
      robot.position_weight: [0.7, 2, 10]
      robot.velocity_weight: [0.04, 0.12, 0.3, 1, 3]
      robot.integral_rate: [1.4, 2, 3]
      robot.weights: [{body: 1}, {body: [0.2, 0.2, 1, 0.8, 0.8, 0.1]}]
