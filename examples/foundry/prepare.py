"""Writes the folders `tokenizer` and `data` that mpt.yaml reads, from Python's own documentation."""

from pydoc_data.topics import topics

from streaming import MDSWriter
from transformers import ByT5Tokenizer

ByT5Tokenizer().save_pretrained("tokenizer")
text = "".join(topics.values())
with MDSWriter(out="data/train", columns={"text": "str"}) as writer:
    for start in range(0, len(text) - 200, 200):
        writer.write({"text": text[start : start + 200]})
