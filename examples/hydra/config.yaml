# A composer-fx recipe as a Hydra config. Hydra composes and sweeps it; composer-fx validates and trains it.
extends: quickstart

algorithms:
  stochastic_residual:
    _target_: composer_fx.algorithms.StochasticResidual
    drop_rate: 0.1
    exclude: [layers.0]

trainer:
  max_duration: 100ba
