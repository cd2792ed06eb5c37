"""The sections of a recipe. These definitions validate recipes and generate the JSON Schema."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from .components import MAPPING_SECTIONS, SINGLE_COMPONENT_SECTIONS, TARGET, Component, make_target_absolute
from .errors import wrap_config_errors
from .imports import import_user_module, make_module_name_absolute
from .options import Count, Integer, Number, Section, parse_quoted_number
from .reading import KeyPath, flatten_mapping, format_key_path, to_yaml
from .sweep import Sweep

BUILTIN_TEXT = "builtin:pydoc"
BYTE_TOKENIZER = "bytes"


def _parse_toggle(value: Any) -> Any:
    """Maps `true` to a section with its defaults, and `false` to no section."""
    return ({} if value else None) if isinstance(value, bool) else value


def _unquote_numbers(options: Any) -> Any:
    if isinstance(options, dict):
        return {key: parse_quoted_number(value) for key, value in options.items()}
    return {} if options is None else options


class Model(Section):
    """The model to train."""

    source: Literal["transformers", "torchvision", "timm", "factory"] = "transformers"
    """The library that builds the model, or `factory` for your own function."""
    name: Annotated[str, Field(min_length=1)]
    """A model's name, directory or config.json; an architecture such as `llama`; or a factory's `file.py:function`."""
    pretrained: bool = True
    """Start from the published weights. A factory decides this for itself."""
    options: Annotated[dict[str, Any], BeforeValidator(_unquote_numbers)] = {}
    """Values for the transformers config, or keywords for the function that builds the model."""
    tokenizer: str | None = None
    """A tokenizer's name or directory, or `bytes`. By default the model's own."""
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's chat template."""
    trust_remote_code: bool = False
    """Let transformers run code that comes with the model."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    lora: Annotated[dict[str, Any] | None, BeforeValidator(_parse_toggle)] = None
    """Train LoRA adapters, with these options of PEFT's LoraConfig."""


class Data(Section):
    """The training and validation data."""

    path: Annotated[str, Field(min_length=1)]
    """A file, a directory, a data set on the Hugging Face hub, or `builtin:pydoc`."""
    eval_path: str | None = None
    """Validation data. By default a validation split if there is one, or else the fraction `holdout`."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The fraction of the training data that is used for validation if there is no validation data."""
    subset: str | None = None
    """The configuration of a hub data set."""
    train_split: str = "train"
    eval_split: str | None = None
    """By default the first of `validation`, `valid`, `val` and `test` that exists."""
    format: Literal["auto", "text", "chat"] = "auto"
    """What `causal_lm` reads: documents, or conversations. By default the columns decide."""
    text_column: str = "text"
    target_column: str = "target"
    label_column: str = "label"
    image_column: str = "image"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """Between the fields of a table. By default the comma, semicolon or tab of its header."""
    max_length: Annotated[Count, Field(ge=2)] = 256
    """Tokens in a sequence."""
    image_size: Count = 224
    image_mean: tuple[Number, Number, Number] | None = None
    """By default the pretrained model's, or else ImageNet's."""
    image_std: tuple[Annotated[Number, Field(gt=0)], ...] | None = Field(None, min_length=3, max_length=3)
    augment: list[Literal["crop", "flip"]] = []
    """Random changes to training images."""
    batch_size: Count = 16
    """Samples in a step, over all processes."""
    group_by_length: bool = False
    """Put training rows of similar length in one batch, which leaves less padding."""
    eval_batch_size: Count | None = None
    num_workers: Annotated[Integer, Field(ge=0)] = 0


class Fsdp(Section):
    """The options of FSDP2."""

    reshard_after_forward: bool = True
    mixed_precision: Literal["DEFAULT", "PURE", "FULL"] = "DEFAULT"


class Imports(Section):
    """The user's modules that a recipe depends on."""

    imports: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
    ] = []
    """Python files or modules to import before the algorithms are built, such as one that registers a format."""

    def import_modules(self) -> None:
        """Imports each entry of `imports`."""
        for name in self.imports:
            with wrap_config_errors(f"imports: can't import {name!r}"):
                import_user_module(name)


class Recipe(Imports):
    """A composer-fx training run."""

    version: Literal[1] = 1
    """The version of the recipe format."""
    name: str = "run"
    """The start of the run directory's name. By default the name of the recipe's file."""
    task: Literal["causal_lm", "seq2seq", "text_classification", "image_classification"]
    seed: Annotated[Integer, Field(ge=0, lt=2**31)] = 17
    output_dir: str = "runs"
    """The directory in which run directories are made."""
    model: Model
    data: Data
    optimizer: dict[str, Any] = {"name": "adamw"}
    scheduler: dict[str, Any] | None = None
    trainer: dict[str, Any]
    fsdp: Annotated[Fsdp | None, BeforeValidator(_parse_toggle)] = None
    """Shard the model over the processes with FSDP2."""
    algorithms: dict[str, dict[str, Any]] = {}
    callbacks: dict[str, dict[str, Any]] = {}
    loggers: dict[str, dict[str, Any]] = {}
    variables: dict[str, Any] = Field({}, exclude=True)
    """Values for `${variables.NAME}` to refer to."""
    sweep: Sweep | None = Field(None, exclude=True)

    # Loggers and callbacks take secrets, so their environment references are serialized unresolved.
    _environment_references: dict[KeyPath, str] = PrivateAttr(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not name.strip(". ") or any(character in name for character in "/\\{}\0") or len(name.encode()) > 200:
            raise ValueError("should be a short directory name without slashes or braces")
        return name

    @model_validator(mode="after")
    def _validate_task(self) -> "Recipe":
        source = self.model.source
        if source in ("torchvision", "timm") and self.task != "image_classification":
            raise ValueError(f"model.source is {source}, which has image models only, but the task is {self.task}")
        if source == "factory" and self.task != "image_classification" and not self.model.tokenizer:
            raise ValueError(f"a factory's model needs model.tokenizer: a name, a directory or '{BYTE_TOKENIZER}'")
        if self.model.lora is not None and (source != "transformers" or self.task == "image_classification"):
            raise ValueError("model.lora needs a text model from transformers")
        if self.data.format != "auto" and self.task != "causal_lm":
            raise ValueError(f"data.format applies to causal_lm, but the task is {self.task}")
        is_generative = self.task in ("causal_lm", "seq2seq")
        if self.sweep and is_generative and "accuracy" in self.sweep.objectives:
            raise ValueError(f"sweep.objectives: {self.task} measures loss and perplexity, not accuracy")
        if self.sweep and not is_generative and "perplexity" in self.sweep.objectives:
            raise ValueError(f"sweep.objectives: {self.task} measures loss and accuracy, not perplexity")
        if self.task == "image_classification":
            sections = self.model_dump(include={"trainer", "scheduler", "algorithms", "callbacks"})
            for key_path, value in flatten_mapping(sections).items():
                if re.search(r"(^|')[\d.e+_]+ ?tok($|')", str(value), re.IGNORECASE):  # a time, or a list of times
                    raise ValueError(
                        f"{format_key_path(key_path)} is {value}, but images have no tokens; use ep, ba or sp"
                    )
        return self

    def get_components(self, section: str) -> list[Component]:
        """Returns the validated entries of `section`, such as `algorithms` or `optimizer`."""
        self.import_modules()
        entries = getattr(self, section)
        if section in MAPPING_SECTIONS:
            return [Component.parse(section, entry, name) for name, entry in entries.items()]
        return [Component.parse(section, entries)] if entries else []

    def to_dict(self) -> dict[str, Any]:
        """Returns the recipe as JSON values."""
        return self.model_dump(mode="json", exclude=None if self.imports else {"imports"})

    def to_yaml(self) -> str:
        """Returns YAML that loads as this recipe."""
        return to_yaml(self.to_dict(), self._environment_references)

    def copy_with_absolute_paths(self) -> "Recipe":
        """Returns a copy with absolute paths, which is independent of the working directory."""
        recipe = self.model_copy(deep=True)
        model, data = recipe.model, recipe.data
        recipe.output_dir = str(Path(recipe.output_dir).expanduser().resolve())
        recipe.imports = [make_module_name_absolute(name) for name in recipe.imports]
        data.path = _make_path_absolute(data.path)
        data.eval_path = data.eval_path and _make_path_absolute(data.eval_path)
        if model.source == "factory":
            model.name = make_target_absolute(model.name)
        elif model.source == "transformers":
            model.name = _make_path_absolute(model.name, required_file="config.json")
        if model.tokenizer and model.tokenizer != BYTE_TOKENIZER:
            model.tokenizer = _make_path_absolute(model.tokenizer)
        model.chat_template = model.chat_template and _make_path_absolute(model.chat_template)
        if recipe.trainer.get("load_path"):
            recipe.trainer["load_path"] = _make_path_absolute(recipe.trainer["load_path"])
        entries = [entry for section in MAPPING_SECTIONS for entry in getattr(recipe, section).values()]
        for entry in entries + [getattr(recipe, section) or {} for section in SINGLE_COMPONENT_SECTIONS]:
            if TARGET in entry:
                entry[TARGET] = make_target_absolute(entry[TARGET])
        return recipe


def _make_path_absolute(name: str, required_file: str = "") -> str:
    """Makes a local path absolute. A hub name is unchanged, even if a directory without `required_file` matches."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.is_file() or (path / required_file).exists() else name
