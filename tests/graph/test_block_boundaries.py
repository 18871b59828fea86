"""Where `find_blocks` divides a ResNet and a MobileNet."""

from helpers import build_narrow_iresnet, export_onnx, load_crops, randomize_batch_norm, to_nchw

from kinbase.graph.blocks import find_blocks
from kinbase.models.loading import load_model


def test_resnet_blocks_are_residual_units(synthetic_dataset):
    inputs = to_nchw(load_crops(synthetic_dataset.val, 4), 127.5, 127.5)
    path = export_onnx(randomize_batch_norm(build_narrow_iresnet(), inputs), "resnet.onnx")
    blocks = find_blocks(load_model(path).backbone.graph)
    assert [block.channel_count for block in blocks] == [4, 4, 4, 8, 8, 128, 128, 16, 16]


def test_mobilenet_blocks_are_separable_convolutions(sface):
    blocks = find_blocks(load_model(sface).backbone.graph)
    assert [block.output for block in blocks] == [f"conv_{index}_relu" for index in range(1, 15)]
