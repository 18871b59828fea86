"""Write small ONNX models node by node, and compare kinbase's results with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from helpers import embed_crops, to_nchw
from onnx import TensorProto, helper, numpy_helper
from reference_networks import CENTERED_SCALING, CPU_ENGINES

import kinbase

CROPS = np.random.default_rng(1).integers(0, 256, (5, 112, 112, 3), np.uint8)
# The channels, height and width of the value "x". The height equals the channel count on purpose.
FEATURE_SHAPE = (4, 4, 7)


def generate_weights(*shape):
    """Return seeded float32 weights."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class ModelWriter:
    """Builds a model whose first convolution gives feature maps "x" of `FEATURE_SHAPE`."""

    def __init__(self):
        self.nodes = []
        self.weights = []
        filters = generate_weights(4, 3, 3, 3) / 3
        self.add("Conv", "images", filters, strides=[28, 16], output="x")

    def add(self, op_type, *inputs, output=None, **attributes):
        """Append a node, and return its output's name. An input that is no name is a constant."""
        output = output or f"value{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._add_weight(value) for value in inputs]
        outputs = [output] if isinstance(output, str) else output
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return output

    def save(self, path="model.onnx", opset=20, batch_size="batch"):
        """Write the model, whose output is that of the last node, and return `path`."""
        image_shape = [batch_size, 3, 112, 112]
        inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, image_shape)]
        outputs = [helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path

    def _add_weight(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name


def run_onnx_runtime(path, images):
    """Return ONNX Runtime's (N, D) outputs, in batches of the file's size or of one image."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    [image_input] = session.get_inputs()
    batch_size = image_input.shape[0] if isinstance(image_input.shape[0], int) else 1
    batches = np.resize(images, (len(images), batch_size, *images.shape[1:]))
    outputs = [session.run(None, {image_input.name: batch})[0] for batch in batches]
    return np.concatenate([output.reshape(batch_size, -1) for output in outputs])[: len(images)]


def assert_matches_onnx_runtime(path):
    """Assert that both engines, and an export, compute what ONNX Runtime computes for `path`."""
    expected = run_onnx_runtime(path, to_nchw(CROPS, 127.5, 127.5))
    assert np.ptp(expected, axis=0).max() > 1e-2  # or ignoring the input would pass
    results = {
        engine: embed_crops(path, CROPS, CENTERED_SCALING, engine=engine) for engine in CPU_ENGINES
    }
    kinbase.export(path, output="exported.onnx", input_scaling=CENTERED_SCALING)
    onnx.checker.check_model("exported.onnx")
    [exported] = onnxruntime.InferenceSession("exported.onnx").run(None, {"crops": to_nchw(CROPS)})
    results["export"] = exported.reshape(len(CROPS), -1)
    for name, actual in results.items():
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4, err_msg=name)
