import numpy as np
import pytest

from tests.support.data_loading import write_file
from tests.support.task_init import choose_cells, get_init_error, make_measurements, run_init, write_columns

AREAS, PRICES = make_measurements(300, 20, 200), make_measurements(300, 110, 590, seed=1)
SENTENCES = [f"the order number {area} came on time" for area in AREAS]
LABELS = choose_cells(["bad", "good"], 300)


@pytest.mark.parametrize(
    "extra_rows",
    [
        f"Total,{sum(AREAS):.2f},{sum(PRICES):.2f}",
        f",{sum(AREAS):.2f},{sum(PRICES):.2f}",
        f"Summe,,{sum(PRICES):.2f}\nAverage,{np.mean(AREAS):.2f},{np.mean(PRICES):.2f}",
        "300,50,99999999",
        "300,50,-9999\n301,60,-9999\n302,70,65535",
    ],
)
def test_init_range_ignores_totals_and_extreme_values(tmp_path, extra_rows):
    path = write_columns(tmp_path / "a.csv", {"n": range(300), "area": AREAS, "price": PRICES})
    write_file(path, path.read_text() + extra_rows)
    config = run_init(path, "--target", "price")[0].data
    assert (config.features, config.ranges) == (["area"], {"price": (100, 600)})


def test_init_range_covers_all_parts_of_large_sorted_file(tmp_path):
    prices = sorted(make_measurements(9000, 110, 590))
    path = write_columns(tmp_path / "a.csv", {"area": make_measurements(9000, seed=1), "price": prices})
    assert run_init(path, "--target", "price")[0].data.ranges == {"price": (100, 600)}


def test_init_range_uses_decimal_mark_of_file(tmp_path):
    path = write_file(tmp_path / "a.csv", "area;price\n1,5;1.200\n2,5;4.800\n0,5;3.100\n")
    assert run_init(path, "--target", "price")[0].data.ranges == {"price": (1000, 5000)}


@pytest.mark.parametrize(
    "texts",
    [
        [f"{subject}的质量{quality}" for subject in "书笔车灯门窗床桌" for quality in ("非常好", "不太好", "很一般")],
        [f"อาหาร{dish}อร่อยมากและบริการดี{end}" for dish in ("ไทย", "จีน", "ทะเล") for end in ("ครับ", "ค่ะ")],
        ["このカメラはとても使いやすいです", "電池がすぐに切れてしまいました"],
        ["សេវាកម្មនេះល្អណាស់សម្រាប់គ្រួសារ", "ខ្ញុំមិនចូលចិត្តម្ហូបនេះទេថ្ងៃនេះ"],
        ["the parcel came on time", "it was broken when it came"],
    ],
    ids=["Chinese", "Thai", "Japanese", "Khmer", "repeated English"],
)
def test_init_drafts_text_task_instead_of_listing_sentences_as_categories(tmp_path, texts):
    task, output = run_init(write_columns(tmp_path / "a.csv", {"c0": choose_cells(texts, 300), "c1": LABELS}))
    assert (task.data.kind, task.data.text, task.data.label) == ("text", "c0", "c1") and texts[0] not in output


@pytest.mark.parametrize("line", ["今天天气很好", "วันนี้อากาศดีมาก"])
def test_init_splits_text_without_spaces_for_vocabulary(tmp_path, line):
    assert len(run_init(write_file(tmp_path / "a.txt", f"{line}\n" * 5))[0].data.vocabulary) >= 4


@pytest.mark.parametrize(
    "columns",
    [
        {"area": AREAS, "price": PRICES},
        {"area": AREAS, "color": choose_cells("rgb", 300), "grade": LABELS},
        {"area": AREAS, "class": choose_cells("123", 300), "target": LABELS},
        {"area": AREAS, "grade": LABELS, "patient": choose_cells(["kim", "sam"], 300)},
        {"text": SENTENCES, "price": PRICES},
        {"text": SENTENCES, "topic": np.arange(300) // 25},
        {"text": SENTENCES, "topic": choose_cells(["Card Fees", "Lost Parcel"], 300)},
        {"text": SENTENCES, "mood": LABELS, "source": choose_cells("xy", 300)},
    ],
    ids=",".join,
)
def test_init_fails_with_options_when_target_is_ambiguous(tmp_path, columns):
    path, last_name = write_columns(tmp_path / "a.csv", columns), list(columns)[-1]
    error = get_init_error(path)
    assert "does not show which column to predict" in error and repr(last_name) in error and "--label" in error
    config = run_init(path, "--target" if last_name == "price" else "--label", last_name)[0].data
    assert config.get_task_type().target_columns == [last_name]


def test_init_requires_kind_when_sample_has_text_and_measurements(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"summary": SENTENCES, "area": AREAS, "label": LABELS})
    assert "pass --kind text or --kind table" in get_init_error(path)
    assert run_init(path, "--kind", "text")[0].data.text == "summary"
    assert run_init(path, "--kind", "table")[0].data.features == ["area"]


def test_init_drafts_next_word_when_only_counter_accompanies_text(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"text": SENTENCES, "speech": np.arange(300) // 5})
    assert run_init(path)[0].data.get_task_type().name == "next_word"


def test_init_task_type_overrides_inferred_one(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"title": SENTENCES, "stars": choose_cells("12345", 300)})
    assert run_init(path)[0].data.classes == list("12345")
    assert run_init(path, "--task-type", "regression")[0].data.targets == ["stars"]
    assert "order" in run_init(path, "--task-type", "next_word")[0].data.vocabulary


def test_init_drafts_series_when_clock_and_long_label_runs_show_recording(tmp_path):
    times = [f"2026-03-01 10:{index // 60:02}:{index % 60:02}" for index in range(300)]
    flags = {"anomaly": [0] * 150 + [1] * 150, "onset": [0] * 150 + [1] + [0] * 149}
    path = write_columns(tmp_path / "a.csv", {"at": times, "flow": AREAS} | flags)
    config = run_init(path)[0].data
    assert (config.kind, config.features, config.label, config.shape) == ("series", ["flow"], "anomaly", [1, 32])
    assert run_init(path, "--kind", "table")[0].data.kind == "table"


def test_init_drafts_table_when_numbered_rows_are_sorted_by_class(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"n": range(300), "area": AREAS, "species": sorted(LABELS)})
    config = run_init(path)[0].data
    assert (config.kind, config.features, config.label) == ("table", ["area"], "species")
