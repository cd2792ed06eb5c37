# What stochastic residuals and 4-bit weights cost and save on the quickstart model. Run with `composer-fx sweep`.
extends: quickstart

algorithms:
  aware_substitution: {activations: null}

sweep:
  search: grid
  objectives: [loss, time]
  parameters:
    algorithms.aware_substitution: [false, true]
    algorithms.stochastic_residual: [false, true]
    algorithms.stochastic_residual.drop_rate: [0.2, 0.5]
