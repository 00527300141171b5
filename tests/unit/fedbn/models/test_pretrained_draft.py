import pytest

from fedbn.models.pretrained_draft import draft_pretrained_tables


@pytest.mark.parametrize(
    ("size", "expected"),
    [((3000, 4000), [192, 256]), ((160, 160), [224, 224]), ((64, 64), [128, 128]), ((100, 1600), [64, 896])],
)
def test_draft_keeps_aspect_ratio_and_limits_upscaling(size, expected):
    assert draft_pretrained_tables(*size, 1)["data"]["shape"] == [1, *expected]


def test_draft_is_none_for_tiny_images():
    assert draft_pretrained_tables(32, 320, 3) is None
