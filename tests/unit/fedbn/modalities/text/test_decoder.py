import numpy as np
import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.modalities.registry import create_decoder
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, read_all_arrays, write_file

TEXT = {"kind": "text", "shape": [5], "classes": ["bad", "good"]}
NEXT_WORD = {"kind": "text", "shape": [4], "vocabulary": ["the", "Cat", "sat"]}
THE, CAT, SAT = 3, 4, 5


def test_hashed_token_ids_match_crc32_check_value():
    crc32_check_value = 0xCBF43926  # of "123456789", from the CRC catalog
    assert make_decoder(TEXT).convert_sample("123456789!").tolist() == [1, 3 + crc32_check_value % 8189, 0, 0, 0]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Good, ""really"" good",good\nnull,bad\n',
        '\ufeffReviews\r\n\r\nLabel ; TEXT\r\nGood;Good, "really" good\r\n;\r\nBAD;null\r\n',
        'id\ttext\tlabel\n7\t"Good,\nreally good"\t1\n8\tnull\t0',
    ],
)
def test_csv_variants_decode_like_plain_texts(tmp_path, content):
    file, decoder = write_file(tmp_path / "a.csv", content), make_decoder(TEXT)
    expected = [decoder.convert_sample(text).tolist() for text in ("good really good", "null")]
    inputs, labels = load_training_arrays(TEXT, file)
    assert inputs.tolist() == expected and labels.tolist() == [1, 0]
    assert [tokens.tolist() for _, tokens in decoder.read_path(file)] == expected


def test_decoder_rejects_unquoted_comma(tmp_path):
    assert "row 2 has 3 cells" in get_load_error(TEXT, write_file(tmp_path / "a.csv", "text,label\nwell, good,good\n"))


def test_decoder_reports_truncated_and_empty_texts(tmp_path, caplog):
    load_training_arrays(TEXT, write_file(tmp_path / "good" / "a.txt", "a b c d e\n\n!!!\n").parent.parent)
    assert "truncated to their first 4 words (see data.shape) (1)" in caplog.text
    assert f"texts contain no words (1): {tmp_path}/good/a.txt, line 3" in caplog.text


def test_next_word_targets_cover_each_known_word_once(tmp_path, caplog):
    inputs, targets = load_training_arrays(NEXT_WORD, write_file(tmp_path / "a.txt", "The cat sat on the cat.\nwho?\n"))
    assert inputs.tolist() == [[1, THE, CAT, SAT], [2, THE, 0, 0]]
    assert targets.tolist() == [[0, 1, 2, -100], [0, 1, -100, -100]]
    assert "no word of the vocabulary were skipped (1)" in caplog.text


def test_next_word_prediction_uses_last_words_and_last_index():
    decoder, logits = make_decoder(NEXT_WORD), np.arange(12).reshape(4, 3)
    assert decoder.convert_sample("sat sat the cat the cat").tolist() == [THE, CAT, THE, CAT]
    assert decoder.task_type.select_output(decoder.convert_sample("the"), logits).tolist() == [3, 4, 5]
    assert decoder.task_type.select_output(decoder.convert_sample(""), logits).tolist() == [0, 1, 2]


def test_decoder_uses_split_column(tmp_path):
    splits = load_data(DataConfig(**NEXT_WORD), write_file(tmp_path / "a.csv", "text,split\nthe,Test\ncat,train\n"))
    assert read_all_arrays(splits.train)[1][:, 0].tolist() == [1] and read_all_arrays(splits.test)[1][
        :, 0
    ].tolist() == [0]
    assert "'later' is neither train nor test" in get_load_error(
        NEXT_WORD, write_file(tmp_path / "a.csv", "text,split\nthe,later")
    )


def test_unspaced_text_is_segmented_by_longest_vocabulary_word():
    decoder = make_decoder(NEXT_WORD | {"shape": [6], "vocabulary": ["กิน", "ข้าว", "你", "你好"]})
    assert decoder.convert_sample("กินข้าว 你好你们").tolist() == [1, 3, 4, 6, 5, 2]


def test_stored_table_without_decoder_version_keeps_version_1_tokens():
    stored_table = DataConfig(**TEXT).model_dump(exclude={"decoder_version"})
    for decoder in (create_decoder(stored_table), make_decoder(stored_table)):
        assert np.count_nonzero(decoder.convert_sample("สวัสดี")) == 2
    assert np.count_nonzero(make_decoder(TEXT).convert_sample("สวัสดี")) == 5


def test_training_data_is_rejected_when_text_column_is_empty(tmp_path):
    file = write_file(tmp_path / "a.csv", "text,label\n,good\n ,bad\n")
    table = {"kind": "text", "classes": ["good", "bad"]}
    assert "contains no training samples; empty texts were skipped (2)" in get_load_error(table, file)


def test_line_with_nul_padding_does_not_stop_other_lines(tmp_path):
    file, errors = write_file(tmp_path / "a.txt", "first\0\0\nsecond\n"), []
    decoder = make_decoder({"kind": "text", "classes": ["good", "bad"]})
    assert [name for name, _ in decoder.read_path(file, errors.append)] == [f"{file}, line 2"]
    assert len(errors) == 1 and "line 1" in str(errors[0])
