description: The HJB solver's defaults on problems with known answers, with Φ and without it.
seeds: [10, 11, 12]
settings: {algo: hjb}
arms:
  Φ: &problems
    grid:
      task: [converse-12, converse-4, converse-3, converse-2, double-integrator, scalar-cubic, nevistic-primbs,
             vamvoudakis-lewis, vrabie-lewis, stochastic-lq]
  no Φ: {<<: *problems, method: plain}
