import pytest
import torch

from fedbn.modalities.image.modality import ImageModality

AUGMENTATIONS = ImageModality.augmentations


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 3, 5, 9), (7, 1, 8, 8)])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_preserves_shape_and_stays_finite(name, shape):
    for images in (255 * torch.rand(shape), torch.zeros(shape)):
        augmented = AUGMENTATIONS[name](images)
        assert augmented.shape == shape and augmented.isfinite().all()


def test_warp_applies_bounded_random_affine_transform():
    # Each pixel contains its own (x, y) coordinates, so the output contains the coordinates that were sampled.
    axis = (torch.arange(32) + 0.5) / 16 - 1
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    augmented = AUGMENTATIONS["warp"](coordinates.expand(200, 2, 32, 32))

    interior = (..., slice(12, 20), slice(12, 20))
    points = torch.cat([coordinates[interior].flatten(1), torch.ones(1, 64)])
    sampled_points = augmented[interior].flatten(2)
    matrices = sampled_points @ points.pinverse()
    torch.testing.assert_close(matrices @ points, sampled_points, rtol=0, atol=1e-4)
    max_deltas = (matrices - torch.eye(2, 3)).abs().amax(0)
    torch.testing.assert_close(max_deltas, torch.tensor([[0.15, 0.2, 0.15], [0.2, 0.15, 0.15]]), rtol=0.05, atol=0)


def test_light_scales_brightness_and_contrast_within_bounds():
    images = 255 * torch.rand(200, 3, 8, 8)
    augmented = AUGMENTATIONS["light"](images)
    brightness = augmented.mean((1, 2, 3)) / images.mean((1, 2, 3))
    contrast = augmented.std((1, 2, 3)) / images.std((1, 2, 3))
    assert (brightness.min().item(), brightness.max().item()) == pytest.approx((0.8, 1.2), abs=0.02)
    assert (contrast.min().item(), contrast.max().item()) == pytest.approx((0.7, 1.3), abs=0.02)


def test_flip_mirrors_about_half_of_batch_horizontally():
    images = torch.rand(200, 3, 4, 5)
    augmented = AUGMENTATIONS["flip"](images)
    is_mirrored = (augmented == images[..., [4, 3, 2, 1, 0]]).flatten(1).all(1)
    assert 70 < is_mirrored.sum() < 130
    assert torch.equal(augmented[~is_mirrored], images[~is_mirrored])


def test_restyle_changes_half_of_batch_and_preserves_mean_and_contrast():
    images = 255 * torch.rand(8, 3, 32, 32)
    augmented = AUGMENTATIONS["restyle"](images)
    assert [torch.equal(*pair) for pair in zip(images, augmented, strict=True)] == [False] * 4 + [True] * 4
    torch.testing.assert_close(augmented.std((1, 2, 3)), images.std((1, 2, 3)), rtol=0.01, atol=0)
    torch.testing.assert_close(augmented.mean((2, 3)), images.mean((2, 3)), rtol=0.02, atol=0)
