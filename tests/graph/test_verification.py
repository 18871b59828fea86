"""An imported graph is compared with ONNX Runtime once, on the engine that runs it."""

import numpy as np
import pytest
import torch
from helpers import embed_crops
from onnx import TensorProto
from onnx_helpers import CROPS, ModelWriter, generate_weights
from reference_networks import CENTERED_SCALING, CPU_ENGINES

import kinbase
from kinbase.backends.torch_network import GraphModule
from kinbase.backends.torch_operators import OPERATORS
from kinbase.errors import UnsupportedModelError
from kinbase.graph import verification
from kinbase.graph.composition import build_ensemble_graph
from kinbase.graph.formats.onnx_reference import OnnxReference
from kinbase.models.loading import load_model


def write_model(op_type, batch_size="batch", **attributes):
    writer = ModelWriter()
    writer.add("Flatten", writer.add(op_type, "x", output="layer", **attributes))
    return writer.save(batch_size=batch_size)


@pytest.fixture
def compared_engines(monkeypatch):
    """The name of the engine in each comparison so far."""
    engine_names = []
    compare_engine = OnnxReference.compare_engine

    def record_comparison(self, engine_name, compile_graph):
        engine_names.append(engine_name)
        compare_engine(self, engine_name, compile_graph)

    monkeypatch.setattr(OnnxReference, "compare_engine", record_comparison)
    return engine_names


@pytest.mark.parametrize("batch_size", ["batch", 1, 2])
def test_wrong_operator_is_refused_by_name(monkeypatch, batch_size):
    monkeypatch.setitem(OPERATORS, "Tanh", torch.sigmoid)
    with pytest.raises(UnsupportedModelError, match=r"model\.onnx .* PyTorch .* Tanh layer"):
        embed_crops(write_model("Tanh", batch_size), CROPS, CENTERED_SCALING, engine="torch")


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_embedding_that_depends_on_its_batch_is_refused_by_name(engine):
    with pytest.raises(UnsupportedModelError, match=r"in a batch than alone.* Softmax layer"):
        embed_crops(write_model("Softmax", axis=0), CROPS, CENTERED_SCALING, engine=engine)


def test_refusal_is_repeated_by_a_later_command(cli, synthetic_dataset):
    arguments = ["--model", write_model("Softmax", axis=0), "--input-scaling", CENTERED_SCALING]
    for _ in range(2):
        cli.expect_error(
            UnsupportedModelError, "embed", synthetic_dataset.val, *arguments, "-o", "faces.npz"
        )


def test_batch_norm_in_training_mode_is_refused_by_name():
    writer = ModelWriter()
    parameters = [generate_weights(4) ** 2] * 4
    outputs = ["layer", "mean", "variance"]
    writer.add("BatchNormalization", "x", *parameters, output=outputs, training_mode=1)
    with pytest.raises(UnsupportedModelError, match=r"BatchNormalization layer.* evaluation mode"):
        embed_crops(writer.save(), CROPS, CENTERED_SCALING)


def test_export_is_verified():
    path = write_model("Softmax", axis=0)
    with pytest.raises(UnsupportedModelError, match="Softmax layer"):
        kinbase.export(path, output="exported.onnx", input_scaling=CENTERED_SCALING)


def test_training_on_part_of_a_graph_verifies_it():
    graph = load_model(write_model("Softmax", axis=0), CENTERED_SCALING).backbone.graph
    with pytest.raises(UnsupportedModelError, match="Softmax layer"):
        GraphModule(graph.extract_subgraph("layer", graph.output_names))


def test_ensemble_verifies_its_members():
    graph = load_model(write_model("Softmax", axis=0), CENTERED_SCALING).backbone.graph
    with pytest.raises(UnsupportedModelError, match="Softmax layer"):
        GraphModule(build_ensemble_graph([graph, graph]))


def test_each_engine_is_verified_once_across_processes(compared_engines):
    path = write_model("Tanh")
    for engine in CPU_ENGINES * 2:
        verification._verified_keys.clear()
        embed_crops(path, CROPS, CENTERED_SCALING, engine=engine)
    assert compared_engines == ["PyTorch", "OpenVINO"]


def test_changed_file_is_verified_again(compared_engines):
    for op_type in ("Tanh", "Relu"):
        embed_crops(write_model(op_type), CROPS, CENTERED_SCALING)
    assert len(compared_engines) == 2


def test_model_that_onnx_runtime_lacks_a_kernel_for_is_accepted():
    writer = ModelWriter()
    expected = np.tan(embed_crops(write_model("Tanh"), CROPS, CENTERED_SCALING))
    value = writer.add("Cast", writer.add("Tanh", "x"), to=TensorProto.BFLOAT16)
    writer.add("Cast", writer.add("Tan", value), to=TensorProto.FLOAT)
    actual = embed_crops(writer.save(opset=22), CROPS, CENTERED_SCALING)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_batch_mixing_is_refused_in_a_model_with_shape_arithmetic():
    writer = ModelWriter()
    writer.add(
        "Expand", writer.add("Softmax", "x", output="layer", axis=0), writer.add("Shape", "x")
    )
    with pytest.raises(UnsupportedModelError, match=r"in a batch than alone.* Softmax layer"):
        embed_crops(writer.save(), CROPS, CENTERED_SCALING)
