import pytest

from fedbn.formatting import escape_control_characters, format_bytes, format_truncated_list


@pytest.mark.parametrize(
    ("items", "expected"), [("", ""), ("ab", "a, b"), ("abc", "a, b and 1 more"), ("a" * 1202, "a, a and 1,200 more")]
)
def test_format_truncated_list_counts_omitted_items(items, expected):
    assert format_truncated_list(list(items), 2) == expected


@pytest.mark.parametrize(("byte_count", "expected"), [(0, "0 B"), (999, "999 B"), (999_500, "1 MB"), (1540, "1.54 kB")])
def test_format_bytes_uses_three_significant_digits(byte_count, expected):
    assert format_bytes(byte_count) == expected


def test_escape_control_characters_keeps_printable_unicode():
    assert escape_control_characters("é\x1b[2J\u202e") == r"é\x1b[2J\u202e"
