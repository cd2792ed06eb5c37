"""Helpers that run and inspect exported files with onnxruntime's default optimizations."""

from collections import Counter

import onnx
import onnxruntime
import torch


def run_onnx(model, **inputs):
    """`model` is a path or a ModelProto."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return [
        torch.from_numpy(array) for array in session.run(None, {name: array.numpy() for name, array in inputs.items()})
    ]


def count_ops(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def load_initializers(path):
    return {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


def compute_relative_error(actual, expected):
    return float((actual - expected.detach()).norm() / expected.detach().norm())


def make_example_inputs(architecture, size, length):
    batch = architecture.make_batch(size, length)
    del batch["labels"]
    if architecture.task == "seq2seq":
        batch["decoder_input_ids"] = batch["input_ids"][:, : length - 3].clone()
    return batch
