description: The sweep's best settings on fresh seeds, with Φ and the HJB loss and without.
seeds: [1, 2, 3, 4, 5]
config: base.yaml
settings: {ppo.learning_rate: 3e-3}
arms:
  method: {}
  plain: {method: plain}
comparisons: [{arm: method, rival: plain}]
