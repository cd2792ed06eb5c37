"""The report of the sites that the passes changed or skipped."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Site:
    """One location in the model that a pass matched.

    Attributes:
        transform: The name of the pass.
        name: The module path and the kind of op, as `path:kind`.
        block: The path of the module whose graph holds the site.
        changed: False if the pass skipped the site.
        detail: What runs at the site, or the reason for skipping it.
        error: The relative quantization error, if it is recorded. Reports list the largest first.
    """

    transform: str
    name: str
    block: str
    changed: bool
    detail: str
    error: float | None = None


@dataclass(frozen=True)
class Report:
    """The sites of one model.

    Attributes:
        transforms: The names of the passes, in the order in which they run.
        sites: The changed and the skipped sites.
        untraced: For each module whose own code runs untransformed, the reason.
        notes: Effects of the passes outside the graphs.
    """

    transforms: tuple[str, ...]
    sites: tuple[Site, ...]
    untraced: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def counts(self) -> Counter[str]:
        """The number of sites that each transform changed."""
        counts = Counter(dict.fromkeys(self.transforms, 0))
        counts.update(site.transform for site in self.sites if site.changed)
        return counts

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values, for JSON."""
        sites = [asdict(site) for site in self.sites]
        return {"counts": dict(self.counts), "sites": sites, "untraced": dict(self.untraced), "notes": list(self.notes)}

    def __str__(self) -> str:
        lines = []
        for transform, changed_count in self.counts.items():
            sites = [site for site in self.sites if site.transform == transform]
            lines.append(f"{transform}: {changed_count} changed, {len(sites) - changed_count} skipped")
            for mark, is_changed in (("+", True), ("-", False)):
                entries = [(site.name, site.detail) for site in sites if site.changed == is_changed]
                lines += [f"  {mark} {name}: {detail}" for name, detail in entries]
        if self.untraced:
            lines.append("not traced (their children are transformed on their own):")
            lines += [f"  - {path}: {reason}" for path, reason in _group_by_pattern(self.untraced)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def _group_by_pattern(reasons: dict[str, str]) -> list[tuple[str, str]]:
    """Returns one entry for all paths that differ only in their numbers."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, reason in reasons.items():
        groups[re.sub(r"\b\d+\b", "*", path), reason].append(path or "(the model)")
    return [
        (paths[0] if len(paths) == 1 else f"{glob} ({len(paths)})", reason) for (glob, reason), paths in groups.items()
    ]
