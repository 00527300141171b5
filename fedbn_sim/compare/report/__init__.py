"""Output formats of a comparison: the terminal table and the HTML report."""
