"""Hyperparameter sweeps on Optuna: the search space, the shared study, one subprocess per trial, and the results."""

from .worker import run_sweep

__all__ = ["run_sweep"]
