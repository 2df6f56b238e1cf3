# The arms of `make exp-walk ARGS="SCENE ... --arms NAME ..."`, as changes to the defaults of command.type velocity.
method: {}
proprioceptive: {observation.type: proprioceptive}
riccati: {algo: lqr}
no-phi-in-critic: {lyapunov.critic: false}
no-base-action: {lyapunov.base_action: false}
hjb-gradient: {hjb.form: slope}
ddpg: {algo: ddpg}
plain: {method: plain, steps: 1850000, evaluation.every: 1850000, ppo.noise_scale: 0.25, ppo.learning_rate: 0.001}
