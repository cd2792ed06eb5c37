"""Run with `python train.py --multirun algorithms.stochastic_residual.drop_rate=0.1,0.3`."""

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from composer_fx.cli.training import train
from composer_fx.configs import load_recipe


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    recipe = load_recipe(config)
    recipe.output_dir = HydraConfig.get().runtime.output_dir
    return train(recipe).metrics["loss"]  # what Hydra's sweeper plugins minimise


if __name__ == "__main__":
    main()
