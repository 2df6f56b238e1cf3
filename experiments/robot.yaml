description: >-
  A tumbling quadrotor with ±30% mass returns to within 5 cm of its goal. Each arm has its best settings from
  robot-tuning.yaml; the method's are the defaults. All have integral action.
seeds: [10, 11, 12, 13, 14]
settings: {task: quadrotor-mujoco, compile: true}
arms:
  method: {}
  plain: {method: plain}
  tuned lqr: {algo: lqr, robot: {position_weight: 0.7, velocity_weight: 0.3}}
  default lqr: {algo: lqr}
