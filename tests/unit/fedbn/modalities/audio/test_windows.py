import numpy as np
import pytest

from fedbn.modalities.audio.windows import iter_windows


@pytest.mark.parametrize("block_count", [1, 7, 300])
@pytest.mark.parametrize(
    ("sample_count", "stride", "expected_starts"),
    [
        (0, 100, []),
        (100, 100, [0]),
        (205, 100, [0, 100]),
        (230, 100, [0, 100, 130]),
        (200, 40, [0, 40, 80, 100]),
        (350, 250, [0, 250]),
    ],
)
def test_iter_windows_is_independent_of_block_size(sample_count, stride, expected_starts, block_count):
    blocks = np.array_split(np.arange(sample_count, dtype=np.float32), block_count)
    actual = [(window.start, window.samples.tolist()) for window in iter_windows(blocks, 100, stride)]
    assert actual == [(start, list(range(start, start + 100))) for start in expected_starts]


def test_iter_windows_centers_short_recording_in_its_dc_offset():
    (window,) = iter_windows([np.float32([1, 3])], 6, 6)
    assert window.samples.tolist() == [2, 2, 1, 3, 2, 2]
