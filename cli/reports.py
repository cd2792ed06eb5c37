"""Formats the transform report for a terminal. Blocks with identical entries are listed once."""

import itertools
import re
from collections import defaultdict

from ..fx import Report

_INDEX = re.compile(r"(?<![^.])\d+(?![^.:])")
_DROP_RATE = re.compile(r"^p=([\d.e-]+)")


def format_report(report: Report) -> str:
    """Returns the sites of `report` grouped by block, followed by its notes and the count of each transform."""
    # {block path with * for its indices: {entry: the paths of the blocks that have it}}
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    drop_rates = [float(match[1]) for site in report.sites if (match := _DROP_RATE.match(site.detail))]
    # Blocks that differ only in their drop rate share an entry.
    rate_range = f"p={min(drop_rates):g} to {max(drop_rates):g}" if len(set(drop_rates)) > 2 else r"\g<0>"
    for site in report.sites:
        path_end = max((match.end() for match in _INDEX.finditer(site.name)), default=0)
        block_path, local_name = site.name[:path_end], site.name[path_end:].lstrip(".:")
        entry = (
            f"{'+' if site.changed else '-'} {site.transform} {local_name}: {_DROP_RATE.sub(rate_range, site.detail)}"
        )
        groups[_INDEX.sub("*", block_path)][entry].append(block_path)

    lines = []
    for entries in groups.values():
        block_paths = list(dict.fromkeys(itertools.chain(*entries.values())))
        lines.append(_format_paths(block_paths) or "outside the numbered blocks")
        for entry, paths in sorted(entries.items(), key=lambda item: item[0].split()[1]):  # by transform
            lines.append(f"  {entry}" + ("" if len(paths) == len(block_paths) else f" (in {_format_indices(paths)})"))
    untraced_paths: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, reason in report.untraced.items():
        untraced_paths[_INDEX.sub("*", path), reason].append(path)
    lines += [
        f"note: {_format_paths(paths) or 'the model'} is transformed one submodule at a time, and its own code runs "
        f"unchanged ({reason})"
        for (_, reason), paths in untraced_paths.items()
    ]
    lines += [f"note: {note}" for note in report.notes]
    for transform, changed_count in report.counts.items():
        site_count = sum(site.transform == transform for site in report.sites)
        lines.append(f"{transform}: {changed_count} changed (+), {site_count - changed_count} skipped (-)")
    return "\n".join(lines)


def _format_paths(paths: list[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{_INDEX.sub('*', paths[0])} ({_format_indices(paths)})"


def _format_indices(paths: list[str]) -> str:
    """Formats the indices in `paths`, with consecutive ones as a range: `0-3, 5`."""
    indices = sorted({tuple(map(int, _INDEX.findall(path))) for path in paths})
    groups = itertools.groupby(enumerate(indices), lambda item: (item[1][:-1], item[1][-1] - item[0]))
    ranges = ([".".join(map(str, index)) for _, index in group] for _, group in groups)
    return ", ".join(names[0] if len(names) == 1 else f"{names[0]}-{names[-1]}" for names in ranges)
