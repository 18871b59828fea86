"""The custom backward pass of depthwise convolution."""

import pytest
import torch

from kinbase.backends.torch_gradients import DepthwiseConvFunction


@pytest.mark.parametrize(("stride", "size"), [(1, (6, 7)), (2, (8, 8)), (2, (7, 9))])
def test_depthwise_gradient_equals_autograd(stride, size):
    torch.manual_seed(0)
    images = torch.randn(2, 5, *size, requires_grad=True)
    weight = torch.randn(5, 1, 3, 3, requires_grad=True)
    bias = torch.randn(5, requires_grad=True)
    inputs = (images, weight, bias)
    output = DepthwiseConvFunction.apply(*inputs, stride)
    reference_output = torch.conv2d(*inputs, stride=stride, padding=1, groups=5)

    actual = torch.autograd.grad(output.sin().sum(), inputs)
    expected = torch.autograd.grad(reference_output.sin().sum(), inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
