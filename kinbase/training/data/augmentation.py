"""Image augmentation. Colour jitter and lighting noise reproduce MXNet's operators.

The random parameters are sampled on the host, and applied on the images' device without any copy
or synchronisation. All images are float RGB tensors of shape (N, 3, H, W), from 0 to 255.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from kinbase.training.recipe import AugmentationConfig

# The operations of colour jitter.
BRIGHTNESS = 0
CONTRAST = 1
SATURATION = 2

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# ImageNet's principal colour components (columns), times their eigenvalues.
_LIGHTING_BASIS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * (55.46, 4.794, 1.148)


def augment_images(pixels: Tensor, config: AugmentationConfig, rng: np.random.Generator) -> Tensor:
    """Apply each enabled augmentation, with independent random parameters for each image."""
    arrays = sample_augmentation(config, len(pixels), rng)
    parameters = {name: torch.from_numpy(array).to(pixels.device) for name, array in arrays.items()}
    return apply_augmentation(pixels, config, parameters)


def sample_augmentation(
    config: AugmentationConfig, image_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the parameters of each enabled augmentation, with one row for each image."""
    parameters: dict[str, np.ndarray] = {}
    if strength := config.color_jitter:
        parameters["jitter_order"] = rng.permuted(np.tile(np.arange(3), (image_count, 1)), axis=1)
        parameters["jitter_factors"] = 1 + rng.uniform(-strength, strength, (3, image_count)).T
    if config.lighting:
        parameters["lighting"] = rng.normal(0, config.lighting, (image_count, 3))
    if config.gamma:
        parameters["gamma"] = np.exp(rng.uniform(-config.gamma, config.gamma, image_count))
    if config.scales:
        parameters["scale"] = rng.choice(config.scales, image_count)
    if config.flip:
        parameters["flip"] = rng.integers(2, size=image_count)
    if config.shift:
        parameters["shift"] = rng.integers(-config.shift, config.shift + 1, (image_count, 2))
    return parameters


def apply_augmentation(
    pixels: Tensor, config: AugmentationConfig, parameters: Mapping[str, Tensor]
) -> Tensor:
    """Apply the result of `sample_augmentation`, given as tensors on the device of `pixels`."""
    if config.color_jitter:
        jitter_steps = zip(
            parameters["jitter_order"].T, parameters["jitter_factors"].T, strict=True
        )
        for operations, factors in jitter_steps:
            pixels = apply_color_jitter(pixels, operations, factors)
    if config.lighting:
        pixels = add_lighting_noise(pixels, parameters["lighting"])
    if config.gamma:
        pixels = 255 * (pixels / 255) ** _broadcast_per_image(parameters["gamma"])
    if config.scales:
        pixels = resample_images(pixels, parameters["scale"], config.scales)
    if config.flip:
        pixels = pixels.flip(3).where(_broadcast_per_image(parameters["flip"]).bool(), pixels)
    if config.shift:
        pixels = shift_images(pixels, parameters["shift"])
    return pixels


def apply_color_jitter(pixels: Tensor, operations: Tensor, factors: Tensor) -> Tensor:
    """Blend each image with black, with its mean luma, or with its greyscale version.

    Args:
        pixels: The images.
        operations: `BRIGHTNESS`, `CONTRAST` or `SATURATION` for each image.
        factors: The weight of each original image in its blend.
    """
    image_weights = _broadcast_per_image(factors)
    mean_weights = _broadcast_per_image((1 - factors) * (operations == CONTRAST))
    gray_weights = _broadcast_per_image((1 - factors) * (operations == SATURATION))
    mean_luma = _broadcast_per_image(pixels.mean((2, 3)) @ _load_luma_weights(pixels.device))
    # MXNet's greyscale for saturation is the blue term alone, and the paper was trained with it.
    gray = pixels[:, 2:] * _LUMA_WEIGHTS[2]
    blended = (pixels * image_weights).add_(mean_weights * mean_luma + gray_weights * gray)
    return _quantize_in_place(blended)


def add_lighting_noise(pixels: Tensor, coefficients: Tensor) -> Tensor:
    """Add PCA lighting noise. `coefficients`, of shape (N, 3), weights the colour components."""
    color_offsets = coefficients.double() @ _load_lighting_basis(pixels.device).T
    return _quantize_in_place(pixels + color_offsets.float().view(-1, 3, 1, 1))


def resample_images(pixels: Tensor, scales: Tensor, possible_scales: Sequence[float]) -> Tensor:
    """Resize each image by its scale and back again, which only loses detail."""

    def resample(images: Tensor, scale: float) -> Tensor:
        resized = F.interpolate(images, scale_factor=scale, mode="bilinear")
        return F.interpolate(resized, images.shape[2:], mode="bilinear")

    pixels = pixels.clone()
    for scale in set(possible_scales) - {1}:
        has_scale = scales == scale
        if pixels.is_cpu:
            pixels[has_scale] = resample(pixels[has_scale], scale)
        else:  # selecting images would synchronise, to count them
            pixels = resample(pixels, scale).where(has_scale.view(-1, 1, 1, 1), pixels)
    return pixels


def shift_images(pixels: Tensor, offsets: Tensor) -> Tensor:
    """Translate each image by its integer (down, right) offset, replicating the border."""
    image_count, channel_count, height, width = pixels.shape
    create_range = functools.partial(torch.arange, device=pixels.device)
    rows = (create_range(height) - offsets[:, :1]).clamp_(0, height - 1)
    columns = (create_range(width) - offsets[:, 1:]).clamp_(0, width - 1)
    rows += height * create_range(image_count)[:, None]
    source_indices = width * rows[:, :, None] + columns[:, None]
    pixel_list = pixels.permute(0, 2, 3, 1).reshape(-1, channel_count)
    shifted = pixel_list.index_select(0, source_indices.flatten())
    return shifted.view(image_count, height, width, channel_count).permute(0, 3, 1, 2)


@functools.cache
def _load_luma_weights(device: torch.device) -> Tensor:
    return torch.tensor(_LUMA_WEIGHTS, device=device)


@functools.cache
def _load_lighting_basis(device: torch.device) -> Tensor:
    return torch.tensor(_LIGHTING_BASIS, device=device)


def _broadcast_per_image(values: Tensor) -> Tensor:
    """Return one float32 value for each image, with shape (N, 1, 1, 1)."""
    return values.float().view(-1, 1, 1, 1)


def _quantize_in_place(pixels: Tensor) -> Tensor:
    """Round down to the uint8 range, as MXNet does after each operator."""
    return pixels.clamp_(0, 255).floor_()
