"""The `composer-fx export` command."""

import argparse
from pathlib import Path

_DEFAULT_NAMES = {"onnx": "model.onnx", "gguf": "model.gguf", "hf": "hf", "compressed-tensors": "compressed-tensors"}
# The format that takes each option.
_OPTION_FORMATS = {
    **dict.fromkeys(("opset", "external_data", "native_types", "matmul_nbits", "kv_cache"), "onnx"),
    "embedding_format": "gguf",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "run", metavar="RUN_OR_CHECKPOINT", type=Path, help="a run directory, or one of its checkpoints"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=_DEFAULT_NAMES,
        help="default: gguf if the output ends in .gguf, or else onnx",
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="the file or directory to write; by default in the run directory"
    )
    onnx = parser.add_argument_group("ONNX", argument_default=argparse.SUPPRESS)
    onnx.add_argument("--opset", type=int, help="default: 21")
    onnx.add_argument("--kv-cache", action="store_true", help="take and return past keys and values, for decoding")
    onnx.add_argument("--external-data", action="store_true", help="put the weights in a file of their own")
    onnx.add_argument("--native-types", action="store_true", help="use ONNX's 4-bit floats and QuantizeLinear")
    onnx.add_argument(
        "--matmul-nbits",
        action=argparse.BooleanOptionalAction,
        help="let onnxruntime's MatMulNBits round its inputs to 8 bits, or (--no-) use only standard operators",
    )
    gguf = parser.add_argument_group("GGUF", argument_default=argparse.SUPPRESS)
    gguf.add_argument(
        "--embedding-format",
        type=str.lower,
        choices=("auto", "q8_0", "none"),
        help="for an unquantized embedding or head; default: none, which keeps its values",
    )


def run_command(args: argparse.Namespace) -> None:
    """Exports the model of a run directory or checkpoint, and prints the export's size and how to serve it."""
    from ..configs.errors import RecipeError, wrap_config_errors

    export_format = args.format or ("gguf" if args.output and args.output.suffix.lower() == ".gguf" else "onnx")
    options = {name: value for name, value in vars(args).items() if name in _OPTION_FORMATS}
    for name in options:
        if _OPTION_FORMATS[name] != export_format:
            raise RecipeError(f"--{name.replace('_', '-')}: applies only to --format {_OPTION_FORMATS[name]}")

    from ..fx.export import describe_export, export_model, validate_format
    from .training import load_trained, suppress_library_output

    validate_format(export_format)
    if "opset" in options:
        with wrap_config_errors("--opset"):
            validate_format(export_format, opset=options["opset"])
    trained = load_trained(args.run)
    directory = trained.checkpoint.parent
    output = (
        args.output
        or (directory.parent if directory.name == "checkpoints" else directory) / _DEFAULT_NAMES[export_format]
    )
    if output.resolve() == trained.checkpoint.resolve():
        raise RecipeError(f"--output: {output} is the checkpoint itself")
    with suppress_library_output():
        preprocessor = trained.build_preprocessor()
        path = export_model(
            trained.module, trained.example_inputs, output, export_format, preprocessor, trained.classes, **options
        )
    subject = "the same graph without native types" if options.get("native_types") else "it"
    subject = "its quantized weights" if export_format == "gguf" else subject
    print(f"Exported {trained.checkpoint} to {path} and checked {subject} against the model.")
    print(describe_export(path, export_format))
