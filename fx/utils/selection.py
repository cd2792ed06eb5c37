"""Selection of modules by `include` and `exclude` patterns."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .modules import is_submodule_or_same

Patterns = str | Sequence[str] | None
_WRAPPER_SEGMENTS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "_traced_self"}
# PEFT's wrapped layer is a leaf below the root. Other modules may have this name too, such as the stem of timm's DLA.
_PEFT_SEGMENT = re.compile(r"(\.base_layer)+(?=$|\.(weight|bias|parametrizations)\b)")
# PEFT trains a copy of each module in `modules_to_save`, which replaces the original when the adapters are merged.
_SAVED_MODULE_SEGMENTS = re.compile(r"\.(modules_to_save\.[^.:]+|original_module)(?![^.:])")


def strip_saved_module_segments(name: str) -> str:
    """Returns a module path or site name without the segments that PEFT's `modules_to_save` adds."""
    return _SAVED_MODULE_SEGMENTS.sub("", name)


def clean_path(path: str) -> str:
    """Returns `path` without the segments that wrappers add, so that wrapping a model doesn't change it."""
    path = ".".join(segment for segment in path.split(".") if segment and segment not in _WRAPPER_SEGMENTS)
    return _PEFT_SEGMENT.sub("", strip_saved_module_segments(path))


def parse_patterns(option: str, patterns: Patterns) -> tuple[str, ...]:
    """Returns `patterns` as a tuple, or raises a `ValueError` that names `option`."""
    listed = (patterns,) if isinstance(patterns, str) or not isinstance(patterns, Iterable) else tuple(patterns)
    if patterns is not None and not all(isinstance(pattern, str) and all(pattern.split(".")) for pattern in listed):
        raise ValueError(f"{option} must be module paths such as 'layers.*.mlp', not {patterns!r}")
    return () if patterns is None else listed  # pyright: ignore[reportReturnType]


def matches(path: str, pattern: str) -> bool:
    """Returns whether `pattern` names the module at `path` or an ancestor, starting from any segment."""
    return any(
        is_submodule_or_same(path, matching_path)
        for matching_path in _iter_matching_paths(path.split("."), pattern.split("."))
    )


def _iter_matching_paths(segments: list[str], parts: list[str]) -> Iterator[str]:
    starts = range(len(segments))
    if parts[0].isdigit():  # "0" is the model's first child, not the first child of everything
        starts = [index for index in starts if segments[index].isdigit()][:1]
    ends = set(starts)
    for part in parts:
        if part == "**":
            ends = set(range(min(ends, default=len(segments) + 1), len(segments) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(segments) and fnmatchcase(segments[end], part)}
    return (".".join(segments[:end]) for end in ends)


@dataclass(frozen=True)
class Selection:
    """The module paths that `include` and `exclude` select below `scope`. It supports `path in selection`."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    scope: str = ""  # the module that the transform was applied to; patterns apply below it

    def _to_relative_path(self, path: str) -> str:
        return path[len(self.scope) :].lstrip(".")

    def __contains__(self, path: str) -> bool:
        if not is_submodule_or_same(path, self.scope):
            return False
        included = not self.include or any(matches(self._to_relative_path(path), pattern) for pattern in self.include)
        return included and not self.excludes(path)

    def excludes(self, path: str) -> bool:
        """Returns whether an `exclude` pattern matches `path`."""
        return any(matches(self._to_relative_path(path), pattern) for pattern in self.exclude)

    def describe_unmatched_patterns(self, paths: Iterable[str]) -> list[str]:
        """Returns an error message for each pattern that names no module."""
        paths = [self._to_relative_path(path) for path in paths if is_submodule_or_same(path, self.scope)]
        messages = []
        for option, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns:
                if not any(matches(path, pattern) for path in paths):
                    tails = {".".join(path.split(".")[-len(pattern.split(".")) :]) for path in paths}
                    hint = "".join(
                        f"; did you mean {match!r}?" for match in difflib.get_close_matches(pattern, tails, 1)
                    )
                    messages.append(f"{option} pattern {pattern!r} names no module{hint}")
        return messages
