import pytest

from fedbn.modalities.text.tokenizer import tokenize


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It\u2019s 'FINE',really...", ["it's", "fine", "really"]),
        ("cafe\u0301 Straße", ["café", "strasse"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("很好。ok 👍", ["很", "好", "ok", "👍"]),
    ],
)
def test_tokenize_normalizes_and_splits_words(text, words):
    assert tokenize(text) == words


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("น้ำดี", ["น้ํ", "า", "ดี"]),
        ("ສະບາຍ", ["ສ", "ະ", "ບ", "າ", "ຍ"]),
        ("ល្អណាស់", ["ល្", "អ", "ណា", "ស់"]),
        ("မြန်မာ", ["မြ", "န်", "မာ"]),
        ("𠮷𠮟ㄅㄆ", ["𠮷", "𠮟", "ㄅ", "ㄆ"]),
    ],
)
def test_unspaced_scripts_are_split_except_in_version_1(text, tokens):
    assert tokenize(text) == tokens
    assert tokenize(text, version=1) == ["".join(tokens)]
