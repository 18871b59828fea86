"""The geometric and gamma augmentations."""

import numpy as np
import pytest
import torch

from kinbase.training.data.augmentation import augment_images, shift_images
from kinbase.training.recipe import AugmentationConfig


@pytest.fixture
def pixels():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 255, (40, 3, 8, 8), generator=generator).float()


def apply_single_augmentation(pixels, **option):
    config = AugmentationConfig(color_jitter=0, lighting=0, **option)
    return augment_images(pixels, config, np.random.default_rng(0))


def test_flip_mirrors_some_images_and_keeps_the_others(pixels):
    augmented = apply_single_augmentation(pixels, flip=True)
    outcomes = {
        (image.equal(original), image.equal(original.flip(2)))
        for image, original in zip(augmented, pixels, strict=True)
    }
    assert outcomes == {(True, False), (False, True)}


def test_gamma_is_constant_within_an_image_and_varies_between_images(pixels):
    augmented = apply_single_augmentation(pixels, gamma=0.3)
    gammas = ((augmented / 255).log() / (pixels / 255).log()).flatten(1)
    assert gammas.std(1).max() < 1e-3
    assert gammas.std() > 0.1


def test_downscaling_removes_detail(pixels):
    assert apply_single_augmentation(pixels, scales=[0.5]).std() < 0.6 * pixels.std()


def test_shift_translates_by_its_offset(pixels):
    shifted = shift_images(pixels[:1], torch.tensor([[2, -1]]))
    assert shifted[..., 2:, :-1].equal(pixels[:1, :, :-2, 1:])
