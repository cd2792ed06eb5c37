"""Public data from Debian's packages, as directories with a train, a validation and a test split.

apt-get install dataset-fashion-mnist wordnet-base bible-kjv
"""

import gzip
import math
import random
import shutil
import subprocess
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import datasets
import numpy as np
import transformers
from filelock import FileLock
from PIL import Image

from .trials import ROOT


def cache_directory(write: Callable[[Path], None]) -> Callable[[], str]:
    """Writes the directory atomically on the first call, and returns its path."""

    @wraps(write)
    def get_directory() -> str:
        final = ROOT / "data" / write.__name__.removeprefix("prepare_")
        partial = final.with_suffix(".partial")
        with FileLock(final.with_suffix(".lock")):
            if not final.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                write(partial)
                partial.rename(final)
        return str(final)

    return get_directory


@cache_directory
def prepare_fashion_mnist(directory: Path) -> None:
    """Zalando's images and labels. The last 5,000 training images are the validation split."""

    def read_idx_file(name: str, header: int) -> np.ndarray:
        content = gzip.decompress(Path("/usr/share/datasets/fashion-mnist", f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    splits = {"train": ("train", slice(55_000)), "validation": ("train", slice(55_000, None)), "test": ("t10k", ...)}
    for split, (source, rows) in splits.items():
        images, labels = (
            read_idx_file(f"{source}-images-idx3", 16).reshape(-1, 28, 28),
            read_idx_file(f"{source}-labels-idx1", 8),
        )
        table = {"image": [Image.fromarray(pixels) for pixels in images[rows]], "label": labels[rows]}
        datasets.Dataset.from_dict(table).to_parquet(directory / f"{split}.parquet")


@cache_directory
def prepare_bible(directory: Path) -> None:
    """The King James Bible, split by chapter at random."""
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, text=True, check=True).stdout
    chapters: dict[str, list[str]] = {}
    for verse in verses.splitlines():
        reference, text = verse.split(" ", 1)
        chapters.setdefault(reference.partition(":")[0], []).append(text)
    # Held-out passages are short, so that even a few thousand tokens come from many books.
    texts = ["\n".join(verses) for verses in chapters.values()]
    random.Random(0).shuffle(texts)
    openings = ["\n".join(text.splitlines()[:6]) for text in texts[:240]]
    for split, rows in {"validation": openings[:120], "test": openings[120:], "train": texts[240:]}.items():
        datasets.Dataset.from_dict({"text": rows}).to_parquet(directory / f"{split}.parquet")


@cache_directory
def prepare_wordnet(directory: Path) -> None:
    """Definitions of nouns, labelled with the 26 files that Princeton's lexicographers sorted them into."""
    lines = Path("/usr/share/wordnet/data.noun").read_text(encoding="utf-8").splitlines()
    labels = {line.partition(" | ")[2].strip(): line.split()[1] for line in lines if not line.startswith(" ")}
    rows = [{"text": text, "label": label} for text, label in labels.items()]
    random.Random(0).shuffle(rows)
    for split, part in {"validation": rows[:2000], "test": rows[2000:5000], "train": rows[5000:]}.items():
        if split != "train":
            part.sort(key=lambda row: len(row["text"]))  # less padding
        datasets.Dataset.from_list(part).to_parquet(directory / f"{split}.parquet")


@cache_directory
def prepare_small_fashion_mnist(directory: Path) -> None:
    """The first 1,024 training images, and the first 4,096 of each held-out split."""
    for split, count in {"train": 1024, "validation": 4096, "test": 4096}.items():
        rows = datasets.Dataset.from_parquet(str(Path(prepare_fashion_mnist(), f"{split}.parquet")))
        rows.take(count).to_parquet(directory / f"{split}.parquet")


@cache_directory
def prepare_chats(directory: Path) -> None:
    """Passages of the Bible as chats: log-normal lengths with a median of 150 tokens, the first 40% a prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = datasets.Dataset.from_parquet(str(Path(prepare_bible(), "train.parquet")))["text"]
    tokens, generator, rows = tokenizer("\n".join(texts[:200]), verbose=False)["input_ids"], random.Random(0), []
    roles = ("system", "user", "assistant")  # an empty system turn replaces the template's default one
    template_length = len(
        tokenizer.apply_chat_template([{"role": role, "content": ""} for role in roles], return_dict=False)
    )
    for _ in range(440):
        length, start = round(generator.lognormvariate(math.log(150), 0.6)), generator.randrange(len(tokens) - 2000)
        middle = start + max(1, round(0.4 * length) - template_length)
        contents = (
            "",
            tokenizer.decode(tokens[start:middle]),
            tokenizer.decode(tokens[middle : middle + round(0.6 * length)]),
        )
        rows.append({"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]})
    for split, part in {"train": rows[:400], "test": rows[400:]}.items():
        datasets.Dataset.from_list(part).to_parquet(directory / f"{split}.parquet")
