"""A Hypothesis strategy for corrupt data."""

from hypothesis import strategies as st


@st.composite
def corrupt_bytes(draw, data, min_edit_count=1):
    """Draw a copy of `data` in which up to four bytes are overwritten."""
    corrupt = bytearray(data)
    edit = st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255))
    for index, value in draw(st.lists(edit, min_size=min_edit_count, max_size=4)):
        corrupt[index] = value
    return bytes(corrupt)
