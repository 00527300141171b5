"""Code outside the plug-ins and `init` must use the plug-ins' hooks, not their names."""

import ast
from pathlib import Path

from fedbn.modalities.registry import MODALITIES
from fedbn.task_types.registry import TASK_TYPES

ROOT = Path(__file__).parents[2]
PACKAGES = ("coordinator", "edge_client", "export", "fedbn", "fedbn_sim", "firmware_profiles")
EXEMPT_DIRECTORIES = ("fedbn/modalities/", "fedbn/task_types/", "coordinator/task_init/")


def find_name_comparisons(source):
    """Return the line numbers at which a comparison or a `case` pattern contains a plug-in's name."""
    return [
        literal.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Compare | ast.MatchValue)
        for literal in ast.walk(node)
        if isinstance(literal, ast.Constant) and literal.value in {*MODALITIES, *TASK_TYPES}
    ]


def test_find_name_comparisons_detects_equality_membership_and_patterns():
    source = 'a == "image"\nb in ("x", "regression")\nmatch c:\n case "text": pass\nd = "table"'
    assert sorted(find_name_comparisons(source)) == [1, 2, 4]


def test_source_has_no_comparison_with_modality_or_task_type_name():
    paths = [path.relative_to(ROOT).as_posix() for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    comparisons = [
        f"{path}:{line_number}"
        for path in paths
        if not path.startswith(EXEMPT_DIRECTORIES)
        for line_number in find_name_comparisons((ROOT / path).read_text(encoding="utf-8"))
    ]
    assert comparisons == []
