"""The base class of the passes."""

from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, get_args

from ..graph import join_path
from ..utils import Selection, parse_patterns
from .config import PassConfig
from .context import PassContext

ConfigT = TypeVar("ConfigT", bound=PassConfig)


class GraphPass(Generic[ConfigT]):
    """A rewrite of FX graphs. One instance serves all modules of a model, and is copied and pickled with it.

    A subclass of `GraphPass[MyConfig]` sets `name` and implements `run`. It may override `is_active` and
    `finalize_graph`. `composer_fx.fx.passes.hooks` has the optional hooks.

    Args:
        **options: The fields of the config class.

    Attributes:
        name: The name in reports, checkpoints and ordering constraints.
        run_after: The names of the passes that run before this one, if they are applied. "*" stands for all passes
            that no other constraint orders.
        run_before: The same for the passes that run after this one.
        match_description: What the pass matches, for the error message "found no ...".
        changes_single_operations: False if the pass never changes a module that is one op, which then isn't traced.
        changes_predictions: False if evaluation gives the same outputs without the pass, so a resumed run may omit it.
        disables_kv_cache: Whether the pass, while active in training, needs transformers' default KV cache disabled.
        config: The validated options.
        selection: The module paths that `include` and `exclude` select; supports `path in selection`.
    """

    name: ClassVar[str]
    config_class: ClassVar[type[Any]] = PassConfig
    run_after: ClassVar[tuple[str, ...]] = ()
    run_before: ClassVar[tuple[str, ...]] = ()
    match_description: ClassVar[str] = "op to change"
    changes_single_operations: ClassVar[bool] = True
    changes_predictions: ClassVar[bool] = True
    disables_kv_cache: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if isinstance(argument, type) and issubclass(argument, PassConfig):
                    cls.config_class = argument

    def __init__(self, **options: Any) -> None:
        self.config: ConfigT = self.config_class(**options)
        self.selection = Selection(
            parse_patterns("include", self.config.include), parse_patterns("exclude", self.config.exclude)
        )
        self.has_matched = False

    def run(self, context: PassContext) -> None:
        """Rewrites `context.graph`, and records each site as applied or skipped."""
        raise NotImplementedError(f"{type(self).__name__} must implement run")

    def is_active(self, training: bool) -> bool:
        """Returns whether the pass now applies to a module in this mode. It is called on every forward pass."""
        return True

    def finalize_graph(self, context: PassContext) -> None:
        """Runs after all passes have run on a graph."""

    def get_settings(self) -> dict[str, Any]:
        """Returns, as plain values, the options that determine the graph. Ranks and resumed runs compare them."""
        return self.config.to_settings()

    def get_training_settings(self) -> dict[str, Any]:
        """Returns `get_settings` together with the options that determine the schedule."""
        return self.get_settings() | self.config.to_settings(training=True)

    def add_path_prefix(self, prefix: str) -> None:
        """Runs when the transformed model becomes the submodule `prefix` of another, as PEFT makes it."""
        self.selection = replace(self.selection, scope=join_path(prefix, self.selection.scope))

    def get_replacement_key(self) -> Any:
        """Returns the key by which a pass replaces one that was applied before."""
        return self.name, self.selection

    def is_equivalent(self, other: "GraphPass[Any]") -> bool:
        """Returns whether `other` rewrites every graph in the same way."""
        return self.get_replacement_key() == other.get_replacement_key() and self.get_settings() == other.get_settings()

    def describe_unmatched_options(self, paths: list[str]) -> list[str]:
        """Returns an error message for each option that matches nothing in a model with these module paths."""
        return self.selection.describe_unmatched_patterns(paths)
