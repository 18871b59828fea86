"""Measure the linear maps of a Resize on ONNX Runtime, instead of reimplementing its many modes."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kinbase.graph import Node
from kinbase.graph.onnx_runtime import open_session


def measure_resize_matrices(
    node: Node, weights: Mapping[str, np.ndarray], shape: tuple[int, ...], opset_version: int
) -> dict[int, np.ndarray] | None:
    """Return an (input length, output length) matrix for each axis that `node` resizes.

    Interpolation is separable and preserves a constant, so an input that is 1 at one index of an
    axis, and 0 at the others, gives one row of that axis's matrix.

    Args:
        node: A Resize or an Upsample.
        weights: The constants of its graph.
        shape: The shape of its first input.
        opset_version: The opset that defines its inputs and attributes.

    Returns:
        The matrices by axis, or None if the node does not run with constant scales or sizes.
    """
    input_name = node.inputs[0]
    graph = helper.make_graph(
        [helper.make_node(node.op_type, node.inputs, [node.output], **node.attributes)],
        "resize",
        [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(node.output)],
        [numpy_helper.from_array(weights[name], name) for name in node.inputs if name in weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)])
    try:
        session = open_session(model.SerializeToString(), optimize=False)
        [output] = session.run(None, {input_name: np.zeros(shape, np.float32)})
    except Exception:  # ONNX Runtime's errors have no common base class
        return None

    def measure_row(axis: int, index: int) -> np.ndarray:
        impulse = np.zeros(shape, np.float32)
        impulse.swapaxes(0, axis)[index] = 1
        [response] = session.run(None, {input_name: impulse})
        return np.array(response.swapaxes(0, axis).reshape(output.shape[axis], -1)[:, 0])

    return {
        axis: np.stack([measure_row(axis, index) for index in range(length)])
        for axis, length in enumerate(shape)
        if length != output.shape[axis]
    }
