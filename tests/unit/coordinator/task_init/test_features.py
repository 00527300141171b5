import pytest

from edge_client.data.load import load_data
from tests.support.data_loading import read_all_arrays
from tests.support.task_init import choose_cells, get_init_error, make_measurements, run_init, write_columns


def write_table(directory, cells, delimiter=","):
    columns = {"c0": cells, "c1": make_measurements(len(cells)), "label": choose_cells("ab", len(cells))}
    return write_columns(directory / "a.csv", columns, delimiter)


@pytest.mark.parametrize(
    ("cells", "expected_values", "expected_unit"),
    [
        (["$673.26", "$2,785.77"], [673.26, 2785.77], "$"),
        (["20%", "90%"], [20, 90], "%"),
        (["3.5 kg", "12 kg"], [3.5, 12], "kg"),
        (["-4.5°C", "21.0°C"], [-4.5, 21], "°C"),
        (["7,50 €", "1.234,50 €"], [7.5, 1234.5], "€"),
    ],
)
def test_init_reads_cells_with_unit_as_numbers(tmp_path, cells, expected_values, expected_unit):
    path = write_table(tmp_path, cells * 20)
    config = run_init(path)[0].data
    assert (config.features, config.categories, config.units) == (["c0", "c1"], {}, {"c0": expected_unit})
    inputs, _ = read_all_arrays(load_data(config, path).train)
    assert inputs[:2, 0].tolist() == pytest.approx(expected_values)


@pytest.mark.parametrize(
    ("cells", "expected_error"),
    [
        (["3 kg", "4 kg"] * 4000 + ["500 g"], "row 8002, column 'c0': '500 g' is not in 'kg'"),
        ([*make_measurements(8000), "ERR"], "row 8002, column 'c0': 'ERR' is not a number"),
        (["<0.5"] * 30 + make_measurements(70), "row 2, column 'c0': '<0.5' is not a number"),
        ([f"{index}-" if index % 2 else index for index in choose_cells(range(99), 70)], "-' is not a number"),
        (["north", "south"] * 30 + ["south."], "has both 'south' and 'south.'"),
        ([f"{value} furlongs" for value in make_measurements(70)], "furlongs' is not a number"),
    ],
)
def test_init_fails_when_cell_is_unlike_its_column(tmp_path, cells, expected_error):
    assert expected_error in get_init_error(write_table(tmp_path, cells))


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param(["Leeds"] * 70, id="constant text"),
        pytest.param([""] * 70, id="empty"),
        pytest.param([f"PC {n}" if n % 4 == 0 else n for n in choose_cells(range(9999), 70)], id="ticket numbers"),
    ],
)
def test_init_excludes_column_without_measurements_or_categories(tmp_path, cells):
    task, output = run_init(write_table(tmp_path, cells))
    assert task.data.features == ["c1"] and "Excluded 'c0'" in output


def test_init_keeps_sparse_column_of_large_file(tmp_path):
    assert run_init(write_table(tmp_path, [""] * 300 + [4, 7] + [""] * 5000))[0].data.features == ["c0", "c1"]


def test_init_prints_every_category(tmp_path):
    task, output = run_init(write_table(tmp_path, ["north", "south"] * 3000 + ["west"]))
    assert task.data.categories == {"c0": ["north", "south", "west"]}
    assert "Categories of 'c0', which every device receives: 'north', 'south', 'west'" in output


@pytest.mark.parametrize("values", [["3", "6", "7"], ["0"] * 20 + ["3+"], [f"k{index:02}" for index in range(40)]])
def test_init_lists_categories_when_column_is_declared_categorical(tmp_path, values):
    task, _ = run_init(write_table(tmp_path, values * 3), "--categorical", "c0")
    assert set(task.data.categories["c0"]) == set(values)


def test_init_excludes_second_encoding_of_label(tmp_path):
    labels = choose_cells([0, 1], 40)
    columns = {"c1": make_measurements(40), "label": labels, "label_text": [["ok", "bad"][label] for label in labels]}
    task, output = run_init(write_columns(tmp_path / "a.csv", columns))
    assert task.data.features == ["c1"] and "'label_text': it repeats 'label'" in output


def test_init_fails_when_every_input_is_excluded(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"n": range(40), "label": choose_cells("ab", 40)})
    assert "Excluded 'n': its values are a clock or a counter (--include keeps it)" in get_init_error(path)
