"""Comparisons of the Triton kernels with PyTorch, on a GPU or in Triton's interpreter."""

import logging

import torch
from torch.nn import functional as F


def create_maps(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)


def check_batch_norm(device, shape, has_slope, has_residual):
    """Compare both modes' output, the gradients and the statistics with PyTorch's in float64."""
    from kinbase.backends.triton_batch_norm import BatchNormFunction

    torch.manual_seed(0)
    channel_count = shape[1]
    tensors = [
        create_maps(*shape) + 100,  # in float32, the squares of these would cancel
        *torch.randn(2, channel_count),
        torch.randn(channel_count, 1, 1) if has_slope else None,
        create_maps(*shape) if has_residual else None,
    ]
    output_grad = create_maps(*shape)

    def apply_reference(inputs, scale, shift, slope, residual, mean, variance, *options):
        epsilon, _, training = options
        outputs = F.batch_norm(inputs, mean, variance, scale, shift, training, 0.25, epsilon)
        outputs = F.prelu(outputs, slope.flatten()) if has_slope else outputs
        return outputs + residual if has_residual else outputs

    def compute_results(function, *conversion):
        leaves = [
            t if t is None else t.to(*conversion, copy=True).requires_grad_() for t in tensors
        ]
        statistics = torch.ones(2, channel_count).to(*conversion)
        outputs = function(*leaves, *statistics, 1e-3, 0.75, True)
        outputs.backward(output_grad.to(*conversion))
        evaluated = function(*leaves, *statistics, 1e-3, 0.75, False)
        results = [
            outputs,
            evaluated,
            statistics,
            *(leaf.grad for leaf in leaves if leaf is not None),
        ]
        return [result.detach().to("cpu", torch.float64) for result in results]

    actual = compute_results(BatchNormFunction.apply, device)
    for result, expected in zip(
        actual, compute_results(apply_reference, torch.float64), strict=True
    ):
        assert (result - expected).norm() <= 2e-3 * expected.norm()


def check_convolution(device, dtype, shape, out_channels, kernel_size, stride, padding):
    """Compare a fused BatchNorm, convolution, addition and PReLU with PyTorch's in float32."""
    from kinbase.backends.triton_convolution import run_convolution_kernel

    torch.manual_seed(0)
    inputs = create_maps(*shape, dtype=dtype)
    filters = create_maps(out_channels, shape[1], kernel_size, kernel_size, dtype=dtype) / 8
    input_shift = torch.randn(shape[1], 1, 1)
    coefficients = torch.randn(3, out_channels)
    scale, shift, slope = coefficients
    sums = F.conv2d(inputs + input_shift, filters.float(), None, stride, padding)
    residual = create_maps(*sums.shape, dtype=dtype)
    expected = F.prelu(sums * scale[:, None, None] + shift[:, None, None] + residual, slope)

    tap_shifts = (filters * input_shift).sum(1).flatten(1).T.contiguous()
    arguments = [t.to(device) for t in (inputs, filters, tap_shifts, coefficients, residual)]
    actual = torch.full_like(arguments[-1], torch.nan)
    run_convolution_kernel(*arguments, actual, stride, padding)
    torch.testing.assert_close(actual.float().cpu(), expected, atol=1e-2, rtol=1e-2)


def check_kernels_in_interpreter():
    """Run each kernel on the CPU. `TRITON_INTERPRET` must be set before Triton is imported."""
    from kinbase.backends import torch_conv_fusion, torch_fusion, torch_training_fusion

    logging.basicConfig(level="DEBUG")  # for the reason of a failed self-test
    cpu = torch.device("cpu")
    assert torch_fusion._passes_epilogue_test(cpu)
    assert torch_conv_fusion._passes_convolution_test(cpu, torch.float16)
    assert torch_training_fusion._passes_batch_norm_test(cpu)
    check_convolution("cpu", torch.float16, (2, 64, 3, 4), 128, 3, 2, 1)
    check_batch_norm("cpu", (3, 40, 9, 7), has_slope=True, has_residual=False)
    check_batch_norm("cpu", (2, 5, 3, 3), has_slope=False, has_residual=True)


if __name__ == "__main__":
    check_kernels_in_interpreter()
