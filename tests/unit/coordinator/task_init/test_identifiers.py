"""Clocks, counters, identifiers and personal data are excluded by their values, whatever the column's name."""

import numpy as np
import pytest

from tests.support.task_init import choose_cells, get_init_error, make_measurements, run_init, write_columns

ROW_COUNT = 400
INDICES = np.arange(ROW_COUNT)
RANDOM_STEPS = np.random.default_rng(0).integers(1, 40, ROW_COUNT)


def write_recording(directory, column_name, cells):
    columns = {column_name: cells, "ax": make_measurements(ROW_COUNT), "label": ["ok"] * 200 + ["worn"] * 200}
    return write_columns(directory / "a.csv", columns)


def write_table(directory, column_name, cells):
    columns = {column_name: cells, "pulse": make_measurements(ROW_COUNT), "label": choose_cells("ab", ROW_COUNT)}
    return write_columns(directory / "a.csv", columns)


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param((INDICES / 100).round(2), id="seconds"),
        pytest.param(RANDOM_STEPS.cumsum(), id="jittering milliseconds"),
        pytest.param(INDICES % 64, id="wrapping packet counter"),
        pytest.param((INDICES % 200 / 300).round(3), id="rounded clock that restarts"),
        pytest.param(INDICES // 25, id="clock coarser than the rows"),
        pytest.param(INDICES // 100, id="number of the take"),
        pytest.param(5000 - 2 * INDICES, id="countdown"),
        pytest.param(1_772_000_000 - RANDOM_STEPS.cumsum(), id="epoch, newest first"),
        pytest.param([f"10:{index // 60:02}:{index % 60:02}" for index in INDICES], id="time of day"),
    ],
)
def test_init_excludes_clock_from_recording(tmp_path, cells):
    task, output = run_init(write_recording(tmp_path, "c0", cells), "--window", "32")
    assert (task.data.features, task.data.shape) == (["ax"], [1, 32]) and "Excluded 'c0': its values are" in output


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param((20 + INDICES / 100 + np.random.default_rng(0).normal(0, 0.02, ROW_COUNT)).round(3), id="drift"),
        pytest.param(np.sin(INDICES / 30).round(4), id="slow sine"),
        pytest.param(INDICES // 100 * 50, id="set point"),
        pytest.param([5] * ROW_COUNT, id="constant"),
    ],
)
def test_init_keeps_smooth_channel(tmp_path, cells):
    assert run_init(write_recording(tmp_path, "c0", cells), "--window", "32")[0].data.features == ["c0", "ax"]


@pytest.mark.parametrize(
    "values",
    [
        ["Ann Lee", "Bo Chen", "Dr. Eva Novak"],
        ["Müller, Jörg", "García, Inés"],
        ["ann lee", "jörg müller", "tuan pham"],
        ["priya.nair", "omar.haddad"],
        ["Carla", "Hiroshi", "Ngozi"],
        ["a@example.com", "b@example.com"],
        ["555-0100", "555-0101"],
        ["+44 20 7946 0001", "(020) 7946 0002"],
        ["+442079460001", "07700900002"],
        ["12 High Street", "7 Mill Lane, Leeds"],
        ["Flat 2, 14 Elm Road", "Am Markt 3, 89073 Ulm"],
        ["192.0.2.1", "192.0.2.7"],
        ["2026-03-01", "2026-03-02"],
        ["1/3/26 9:15 AM", "14/3/26 10:15 PM"],
        ["01.03.2026", "14.03.2026"],
        ["3 March 2026", "Apr 4, 2026"],
        ["2026年3月1日", "2026年3月2日"],
        ["20260301", "20260302"],
        ["P-0041", "P-0042"],
        ["402718331", "917263554"],
    ],
    ids=lambda values: values[0],
)
def test_init_excludes_personal_values_and_dates(tmp_path, values):
    task, output = run_init(write_table(tmp_path, "c0", choose_cells(values, ROW_COUNT)))
    assert task.data.features == ["pulse"] and "Excluded 'c0'" in output
    assert not any(value in output for value in values)


@pytest.mark.parametrize("name", ["Patient", "Email Address", "customerID", "Reviewed by", "first_name", "Visit Date"])
def test_init_excludes_column_with_personal_name(tmp_path, name):
    task, output = run_init(write_table(tmp_path, name, choose_cells(["kim", "sam"], ROW_COUNT)))
    assert task.data.features == ["pulse"] and f"Excluded {name!r}" in output and "kim" not in output


@pytest.mark.parametrize("cells", [INDICES + 7000, np.random.default_rng(0).permutation(1000)[:ROW_COUNT]])
def test_init_excludes_row_id_unless_included(tmp_path, cells):
    path = write_table(tmp_path, "c0", cells)
    assert run_init(path)[0].data.features == ["pulse"]
    assert run_init(path, "--include", "C0", "--exclude", "pulse")[0].data.features == ["c0"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("age", sorted(choose_cells(range(30, 75), ROW_COUNT))),
        ("dose", 60 + INDICES % 61),
        ("reaction_time", make_measurements(ROW_COUNT, seed=1)),
        ("phone_calls", choose_cells(range(9), ROW_COUNT)),
        ("has_phone", choose_cells(["yes", "no"], ROW_COUNT)),
        ("risk", choose_cells(["High Risk", "Low Risk"], ROW_COUNT)),
        ("city", choose_cells(["New York", "Los Angeles"], ROW_COUNT)),
        ("PaymentMethod", choose_cells(["Credit Card", "Bank Transfer"], ROW_COUNT)),
        ("c0", choose_cells(["blue collar", "self employed", "senior manager"], ROW_COUNT)),
        ("amount", [f"{1 + index * 7 % 90},{10 + index * 11 % 89},500" for index in range(ROW_COUNT)]),
        ("band", choose_cells(["10-14", "15-19"], ROW_COUNT)),
        ("month", choose_cells(["may", "jun"], ROW_COUNT)),
    ],
)
def test_init_keeps_input_that_resembles_identifier(tmp_path, name, cells):
    assert run_init(write_table(tmp_path, name, cells))[0].data.features == [name, "pulse"]


def test_init_fails_when_increasing_column_can_be_clock_or_sort_key(tmp_path):
    path = write_table(tmp_path, "c0", (RANDOM_STEPS**2).cumsum() / 10)
    assert "pass --exclude 'c0' if it is one, or --include 'c0'" in get_init_error(path)
    assert run_init(path, "--include", "c0")[0].data.features == ["c0", "pulse"]
