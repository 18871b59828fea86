"""The Triton kernels on a GPU, against PyTorch on the CPU."""

import pytest
import torch
from triton_checks import check_batch_norm, check_convolution, create_maps

from kinbase.backends.torch_conv_fusion import can_fuse_convolutions
from kinbase.backends.torch_fusion import apply_epilogue, can_fuse_epilogues
from kinbase.backends.torch_training_fusion import can_fuse_batch_norm

pytest.importorskip("triton")

GPU = torch.device("cuda:0")


@pytest.mark.parametrize("shape", [(3, 64, 7, 7), (2, 5, 9, 4), (1, 1, 3, 3), (2, 2048, 1, 1)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_epilogue_equals_pytorch(shape, has_residual):
    assert can_fuse_epilogues(GPU)
    torch.manual_seed(0)
    residuals = [create_maps(*shape)] * has_residual
    arguments = [create_maps(*shape), torch.randn(3, shape[1]), *residuals]
    actual = apply_epilogue(*[argument.cuda() for argument in arguments])
    torch.testing.assert_close(actual.cpu(), apply_epilogue(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "out_channels", "kernel_size", "stride", "padding"),
    [
        ((1, 64, 5, 9), 192, 3, 1, 1),
        ((130, 128, 7, 6), 128, 3, 2, 1),
        ((3, 64, 8, 8), 512, 1, 2, 0),
        ((2, 192, 2, 6), 64, 5, 1, 2),
    ],
)
def test_convolution_equals_pytorch(dtype, shape, out_channels, kernel_size, stride, padding):
    if torch.cuda.get_device_capability(GPU) != (9, 0):
        pytest.skip("the kernel is for Hopper GPUs")
    assert can_fuse_convolutions(GPU, dtype)
    check_convolution(GPU, dtype, shape, out_channels, kernel_size, stride, padding)


@pytest.mark.parametrize("shape", [(16, 64, 56, 56), (3, 5, 9, 4), (8, 1040, 1, 1)])
@pytest.mark.parametrize("has_slope", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_batch_norm_equals_pytorch(shape, has_slope, has_residual):
    assert can_fuse_batch_norm(GPU)
    check_batch_norm(GPU, shape, has_slope, has_residual)
