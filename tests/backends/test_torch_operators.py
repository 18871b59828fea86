"""The PyTorch implementations of ONNX operators, and their custom gradients."""

import pytest
import torch
from torch.nn import functional as F

from kinbase.backends.torch_operators import OPERATORS
from kinbase.graph.formats.onnx_operators import SUPPORTED_OPERATORS


def test_every_supported_operator_is_implemented():
    assert OPERATORS.keys() >= SUPPORTED_OPERATORS


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (5, 3, 200, 200), (6, 3)])
def test_prelu_gradient_matches_pytorch(shape):
    torch.manual_seed(0)
    inputs = torch.randn(shape, requires_grad=True)
    slope = torch.randn(3, requires_grad=True)
    output_grad = torch.randn(shape)
    actual = OPERATORS["PRelu"](inputs, slope.view(3, *[1] * (inputs.ndim - 2)))
    expected = F.prelu(inputs, slope)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (inputs, slope), output_grad),
        torch.autograd.grad(expected, (inputs, slope), output_grad),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("bias_shapes", [[], [(5,)]], ids=["without bias", "with bias"])
def test_pointwise_gradient_matches_pytorch(bias_shapes):
    torch.manual_seed(0)
    shapes = [(2, 256, 3, 4), (5, 256, 1, 1), *bias_shapes]
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output_grad = torch.randn(2, 5, 3, 4)
    actual = OPERATORS["Conv"](*arguments)
    assert "Pointwise" in type(actual.grad_fn).__name__
    torch.testing.assert_close(
        torch.autograd.grad(actual, arguments, output_grad),
        torch.autograd.grad(F.conv2d(*arguments), arguments, output_grad),
    )


@pytest.mark.parametrize(("channels", "side", "pad"), [(3, 28, 0), (8, 112, 0), (4, 29, 1)])
def test_strided_pointwise_gradient_matches_float64(channels, side, pad):
    torch.manual_seed(0)
    inputs = torch.randn(16, channels, side, side)
    weight = torch.randn(8, channels, 1, 1, requires_grad=True)
    float64_weight = weight.detach().double().requires_grad_()
    OPERATORS["Conv"](inputs, weight, strides=(2, 2), pads=[pad] * 4).square().mean().backward()
    F.conv2d(inputs.double(), float64_weight, stride=2, padding=pad).square().mean().backward()
    torch.testing.assert_close(weight.grad, float64_weight.grad.float(), rtol=1e-3, atol=1e-4)
