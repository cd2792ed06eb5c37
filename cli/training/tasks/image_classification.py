"""Classification of images."""

from typing import Any

import torch
import torchvision
import transformers
from composer.models import ComposerModel
from datasets import Dataset, Image
from PIL.Image import Resampling
from torch.utils.data import default_collate
from torchvision import transforms
from torchvision.datasets import VisionDataset

from ....configs.errors import RecipeError, wrap_config_errors
from ..composer_models import unwrap_module
from ..data import DatasetSplits
from ..models import is_architecture, load_config
from .classification import ClassificationTask, get_class_indices, set_class_names

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageClassificationTask(ClassificationTask):
    """The `image_classification` task. Images are resized, cropped, and normalized as the model expects."""

    column_roles = ("image", "label")
    auto_class_name = "AutoModelForImageClassification"

    def load_datasets(self) -> DatasetSplits:
        """Returns datasets that decode and resize each image on access."""
        data_config = self.recipe.data
        train_table, eval_table, class_names = self.load_labeled_tables()
        train_dataset = ImageDataset(train_table, class_names, data_config.image_size, data_config.augment)
        eval_dataset = ImageDataset(eval_table, class_names, data_config.image_size, [])
        return DatasetSplits(train_dataset, eval_dataset, default_collate, class_names)

    def finalize_datasets(self, splits: DatasetSplits, model: ComposerModel) -> None:
        """Appends the normalization to the transforms of both datasets."""
        for dataset in (splits.train, splits.validation):
            dataset.transform.transforms.append(self._build_normalization(model))

    def collate_inputs(self, model: ComposerModel, inputs: list[Any]) -> Any:
        """Loads the images at the paths `inputs`."""
        table = Dataset.from_dict({"image": list(map(str, inputs)), "label": [""] * len(inputs)})
        dataset = ImageDataset(table.cast_column("image", Image()), [""], self.recipe.data.image_size, [])
        images, labels = default_collate([dataset[index] for index in range(len(dataset))])
        return self._build_normalization(model)(images), labels

    def build_preprocessor(self, model: ComposerModel) -> Any:
        """Returns an image processor that repeats the preprocessing of evaluation, which the model's own may not."""
        normalize, size = self._build_normalization(model), self.recipe.data.image_size
        return transformers.BitImageProcessor(  # resizes the shorter edge, then crops the center
            size={"shortest_edge": size},
            crop_size={"height": size, "width": size},
            resample=Resampling.BILINEAR,
            image_mean=list(normalize.mean),
            image_std=list(normalize.std),
        )

    def _build_normalization(self, model: ComposerModel) -> transforms.Normalize:
        """Uses the recipe's statistics, or else the model's, or else ImageNet's."""
        spec, data_config = self.recipe.model, self.recipe.data
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if spec.source == "timm":
            timm_config: Any = unwrap_module(model).pretrained_cfg
            mean, std = timm_config["mean"], timm_config["std"]
        elif spec.source == "torchvision" and spec.pretrained:
            preset = torchvision.models.get_model_weights(spec.name)["DEFAULT"].transforms()
            mean, std = preset.mean, preset.std
        elif (
            spec.source == "transformers" and spec.pretrained and not (data_config.image_mean and data_config.image_std)
        ):
            with wrap_config_errors("set data.image_mean and data.image_std, as the image processor doesn't load"):
                processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(spec.name)
            mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
        return transforms.Normalize(data_config.image_mean or mean, data_config.image_std or std)

    def create_dummy_batch(self) -> Any:
        """Returns two images of `data.image_size` with their labels."""
        image_size = self.recipe.data.image_size
        return torch.ones(2, 3, image_size, image_size), torch.ones(2, dtype=torch.long)

    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the config with a head for `class_names`."""
        spec = self.recipe.model
        config = load_config(spec, {"image_size": self.recipe.data.image_size} if is_architecture(spec) else None)
        set_class_names(config, class_names)
        return config


class ImageDataset(VisionDataset):
    """A VisionDataset, because Composer's RandAugment, AugMix and ColOut add their transforms to that class."""

    def __init__(self, table: Dataset, class_names: list[str], image_size: int, augmentations: list[Any]) -> None:
        steps: list[Any] = [transforms.Resize(image_size), transforms.CenterCrop(image_size)]
        if "crop" in augmentations:
            steps = [transforms.RandomResizedCrop(image_size, scale=(0.35, 1.0))]
        if "flip" in augmentations:
            steps.append(transforms.RandomHorizontalFlip())
        super().__init__(transform=transforms.Compose([*steps, transforms.ToTensor()]))
        self.table, self.class_indices = table, get_class_indices(class_names)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        assert self.transform is not None
        try:
            row = self.table[index]
        except OSError as error:
            path = self.table.with_format("arrow")[index].to_pylist()[0]["image"]["path"]  # pyright: ignore
            raise RecipeError(f"{path or f'image {index}'}: {error}") from error
        image = row["image"]
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit values at 255
            image = image.point(lambda value: value / 257)
        return self.transform(image.convert("RGB")), self.class_indices[row["label"]]
