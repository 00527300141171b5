import numpy as np
import pytest

from tests.support.data_loading import load_training_arrays, make_decoder, write_file

TABLE = {"kind": "table", "features": ["area"], "targets": ["price"]}
AREAS = np.random.default_rng(0).uniform(20, 200, 20).round(1)
AREA_SUM, PRICE_SUM = f"{AREAS.sum():.1f}", f"{3 * AREAS.sum():.1f}"


def format_rows(areas, first_cell="{index},"):
    return "".join(f"{first_cell.format(index=index)}{area},{3 * area:.1f}\n" for index, area in enumerate(areas))


NUMBERED_CSV = "id,area,price\n" + format_rows(AREAS)
FILES = {
    "total": NUMBERED_CSV + f"Total,{AREA_SUM},{PRICE_SUM}\n",
    "stale total": NUMBERED_CSV + "GRAND TOTAL:,9000,27000\n",
    "total first": "id,area,price\nTotal,9000,27000\n" + format_rows(AREAS),
    "short total": NUMBERED_CSV + f"Total,{PRICE_SUM}\n",
    "unknown language": NUMBERED_CSV + f"Yhteensä,,{PRICE_SUM}\n",
    "no caption": "area,price\n" + format_rows(AREAS, "") + f"{AREA_SUM},{PRICE_SUM}\n",
    "caption in feature": "area,price\n" + format_rows(AREAS, "") + f"Sum,{PRICE_SUM}\n",
    "statistics": NUMBERED_CSV + "Average,110.2,330.6\nMax,200,600\n",
    "subtotals": "region,area,price\n"
    + "".join(
        format_rows(areas, f"{region},") + f"{region} total,{areas.sum():.1f},{3 * areas.sum():.1f}\n"
        for region, areas in [("North", AREAS[:10]), ("South", AREAS[10:])]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_summary_rows_are_skipped_in_training_and_prediction(tmp_path, caplog, name):
    file = write_file(tmp_path / "a.csv", FILES[name])
    inputs, targets = load_training_arrays(TABLE, file)
    np.testing.assert_allclose(np.hstack([inputs, targets]), np.stack([AREAS, 3 * AREAS], 1), rtol=1e-6)
    assert "summary rows, such as totals, were skipped" in caplog.text
    np.testing.assert_array_equal([row for _, row in make_decoder(TABLE).read_path(file)], inputs)


@pytest.mark.parametrize(
    ("table", "content"),
    [
        (TABLE, "grade,area,price\n" + "average,2,2\ngood,1,1\npoor,3,3\n" * 5),
        (TABLE, "procedure,area,price\n" + "hip,2,5\ntotal knee,1,7\nscan,3,1\n" * 5),
        (TABLE, "area,price\n" + "".join(f"{2**power},{2**power}\n" for power in range(15))),
        (TABLE, "area,price\n" + "0,0\n" * 15),
        (
            TABLE | {"features": ["brand", "area"], "categories": {"brand": ["Total", "Shell"]}},
            "brand,area,price\n" + "Shell,1,2\nShell,2,3\nTotal,3,4\n" * 5,
        ),
        ({"kind": "text", "classes": ["a", "b"]}, "text,label\n" + "hello,a\n911,b\ntotal,a\n" * 5),
    ],
)
def test_data_rows_that_resemble_summaries_are_kept(tmp_path, table, content):
    assert len(load_training_arrays(table, write_file(tmp_path / "a.csv", content))[0]) == 15


def test_random_count_data_has_no_summary_rows(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(20):
        content = "area,price\n" + "".join(f"{area},{price}\n" for area, price in rng.poisson(0.7, (40, 2)))
        assert len(load_training_arrays(TABLE, write_file(tmp_path / "a.csv", content))[0]) == 40
