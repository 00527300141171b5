import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.readers.numbers import parse_number, parse_number_candidates
from tests.support.data_loading import (
    ONE_FEATURE_TABLE,
    get_load_error,
    make_decoder,
    read_all_arrays,
    write_one_feature_csv,
)


def write_cells(path, cells):
    return write_one_feature_csv(path, [(f'"{cell}"', "rare") for cell in cells])


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        (["$673.26", "$2,785.77", "5"], [673.26, 2785.77, 5], "$"),
        (["20%", "0.5 %", "0"], [20, 0.5, 0], "%"),
        (["1.234,50 €", "-3,2 €"], [1234.5, -3.2], "€"),
        (["-£5", "(£1,200.50)", "£(3)", "£-4"], [-5, -1200.5, -3, -4], "£"),
        (["$1,200", "$950"], [1200, 950], "$"),
        (["21.5 °C", "-3℃"], [21.5, -3], "°C"),
        (["9.81 m/s²", "0.5m/s2"], [9.81, 0.5], "m/s2"),
    ],
)
def test_cells_with_units_decode_equally_in_training_and_prediction(tmp_path, cells, expected, unit):
    file = write_cells(tmp_path / "a.csv", cells)
    splits = load_data(DataConfig(**ONE_FEATURE_TABLE), file)
    assert read_all_arrays(splits.train)[0][:, 0] == pytest.approx(expected)
    assert splits.measured_keys == {"units": {"x": unit}}
    decoder = make_decoder(ONE_FEATURE_TABLE | splits.measured_keys)
    assert [row[0] for _, row in decoder.read_path(file)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2 kg", "500 g"], "'500 g' is in g, but the column is in kg"),
        (["$2", "€3"], "'€3' is in €, but the column is in $"),
        (["20%", "0.3"], "'0.3' can be a fraction or a percentage"),
        (["300", "5m"], "'5m' is in m, but the column has no unit"),
        (["2 kg", "500"], "'500' has no unit"),
        (["300", "5k"], "'5k' is not a number"),
    ],
)
def test_mixed_units_are_rejected(tmp_path, cells, expected):
    assert f"row 3, column 'x': {expected}" in get_load_error(ONE_FEATURE_TABLE, write_cells(tmp_path / "a.csv", cells))


@pytest.mark.parametrize(("units", "cell"), [({"x": "kg"}, "5 lb"), ({"x": "%"}, 0.2), ({}, "20%")])
def test_prediction_rejects_unit_that_differs_from_training(units, cell):
    decoder = make_decoder(ONE_FEATURE_TABLE | {"units": units})
    with pytest.raises(FedbnError, match="the column"):
        decoder.convert_sample({"x": cell})
    with pytest.raises(FedbnError, match=r"row 2.*the column"):
        list(decoder.read_lines(["x\n", f"{cell}\n"]))


@pytest.mark.parametrize("cell", ["2026-03-01", "12:30", "555-0100", "A12", "12 High St", "1st", "(555)", "$", "12B"])
def test_identifiers_are_not_numbers(cell):
    assert not parse_number_candidates(cell)


def test_names_with_units_are_not_compared_by_value():
    assert parse_number("5mg") is None
