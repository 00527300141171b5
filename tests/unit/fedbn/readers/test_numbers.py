from hypothesis import given, settings
from hypothesis import strategies as st

from fedbn.readers.numbers import parse_number_candidates


@settings(derandomize=True, deadline=None)
@given(st.integers(-(10**11), 10**11), st.integers(0, 4), st.sampled_from([".", ".,", ". ", ".'", ",", ",.", ", "]))
def test_parse_number_candidates_inverts_formatting(digits, decimals, marks):
    value = digits / 10**decimals
    text = f"{value:_.{decimals}f}".translate({ord("."): marks[0], ord("_"): marks[1:]})
    assert parse_number_candidates(text)[marks[0]] == value
