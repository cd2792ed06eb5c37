"""The container of the ONNX model under construction."""

from collections.abc import MutableMapping
from pathlib import Path

import onnx
import onnx_ir as ir

DEFAULT_OPSET = 21  # the first with 4-bit integers and blocked scales
PROTOBUF_LIMIT = 2**31 - 2**26  # bytes of weights, with a margin for the graph


class GraphBuilder:
    """Holds an onnx_ir `model`, which is empty until `DynamoInterpreter.run` replaces it.

    Args:
        target_opset: The version of the default operator set.

    Raises:
        ValueError: If `target_opset` is below 18, or newer than the installed onnx supports.
    """

    def __init__(self, target_opset: int = DEFAULT_OPSET) -> None:
        if not 18 <= target_opset <= onnx.defs.onnx_opset_version():
            raise ValueError(f"the opset must lie between 18 and {onnx.defs.onnx_opset_version()}, not {target_opset}")
        self.model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": target_opset}, name="main"), ir_version=10)

    @property
    def opset(self) -> int:
        """The version of the default operator set."""
        return self.model.opset_imports[""]

    @property
    def graph(self) -> ir.Graph:
        """The main graph."""
        return self.model.graph

    @property
    def initializers(self) -> MutableMapping[str, ir.Value]:
        """The main graph's initializers by name."""
        return self.model.graph.initializers

    @property
    def functions(self) -> dict[ir.OperatorIdentifier, ir.Function]:
        """The local functions by (domain, name, overload)."""
        return self.model.functions

    def to_onnx(self) -> onnx.ModelProto:
        """Returns the model as a protobuf message."""
        return ir.to_proto(self.model)

    def save(self, path: str | Path, external_data: bool | None = None) -> None:
        """Writes the model to a file.

        Args:
            path: The file to write.
            external_data: Whether to write the weights to `path` + ".data". By default, only above 2 GB.

        Raises:
            ValueError: If `external_data` is False and the weights exceed protobuf's limit of 2 GB.
        """
        byte_count = sum(
            value.const_value.nbytes for value in self.initializers.values() if value.const_value is not None
        )
        if external_data is False and byte_count > PROTOBUF_LIMIT:
            raise ValueError(
                f"external_data=False, but {byte_count / 1e9:.1f} GB of weights don't fit into one ONNX file"
            )
        is_external = byte_count > PROTOBUF_LIMIT if external_data is None else external_data
        ir.save(self.model, path, format="protobuf", external_data=f"{Path(path).name}.data" if is_external else None)
