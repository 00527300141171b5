import pytest

from tests.support.data_loading import write_file
from tests.support.task_init import run_init, write_columns


@pytest.mark.parametrize(("word_count", "expected_length"), [(63, 64), (64, 128), (300, 320), (2000, 1024)])
def test_init_fits_input_length_to_texts_in_csv_and_directories(word_count, expected_length, tmp_path):
    texts = {"good": "fine " * word_count, "bad": "poor " * word_count}
    csv_path = write_columns(tmp_path / "a.csv", {"text": list(texts.values()), "label": list(texts)})
    for label, text in texts.items():
        write_file(tmp_path / "texts" / label / "a.txt", text)
    assert [run_init(path)[0].data.input_shape for path in (csv_path, tmp_path / "texts")] == [(expected_length,)] * 2
