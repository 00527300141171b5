"""`edge-client evaluate`, and its HTML report in Chromium."""

import base64
import io
import json
import stat

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import sync_playwright

from edge_client.cli.main import main
from edge_client.evaluation.previews import build_previews
from fedbn.config.data import DataConfig
from fedbn.task import parse_task
from tests.support.brokers import find_executable
from tests.support.tasks import make_image_task, make_stripe_images, write_stripe_images
from tests.support.versions import CLASSES, FEATURES, make_table_task, train_version, write_csv, write_table

MARKUP = '<img src=x onerror="document.title=1"></td>{{ 7*7 }}'


def run_evaluate(state_dir, *arguments, exit_code=0):
    arguments = ["evaluate", "--client-id", "a", "--state-dir", state_dir, *arguments]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    """Version 1 is a classifier, and version 2 a regression model."""
    directory = tmp_path_factory.mktemp("evaluate")
    data_path = write_table(directory / "data.csv", 300)
    train_version(directory, make_table_task(), data_path)
    regression_keys = {"classes": [], "features": ["current"], "targets": ["pressure"]}
    train_version(directory, make_table_task(data=regression_keys), data_path)
    return directory


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_executable("chromium"), args=["--disable-gpu"])


def open_report(browser, path):
    """Return a page that shows `path`, after asserting that it requested nothing else."""
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
    return page


def test_json_matches_hand_counted_confusion_matrix(state_dir, tmp_path):
    # The rows are at the centroids of idle, normal and fault, which the model predicts.
    rows = [[0, 0, "idle"]] * 50 + [[4, 0, "idle"]] * 10 + [[4, 0, "normal"]] * 30 + [[0, 4, "normal"]] * 10
    data_path = write_csv(tmp_path / "new.csv", [*FEATURES, "label"], rows)
    record = json.loads(run_evaluate(state_dir, "--model-version", 1, "--data", data_path, "--json"))
    assert record["confusion_matrix"] == [[50, 10, 0], [0, 30, 10], [0, 0, 0]]
    assert (record["accuracy"], record["samples"], record["classes"]) == (80, 100, CLASSES)
    assert record["per_class"] == {
        "idle": {"precision": 100, "recall": pytest.approx(500 / 6), "support": 60},
        "normal": {"precision": 75, "recall": 75, "support": 40},
        "fault": {"precision": 0, "recall": None, "support": 0},
    }
    assert "classes with no sample: fault." in run_evaluate(state_dir, "--model-version", 1, "--data", data_path)


def test_default_data_reproduces_metrics_of_run(state_dir, tmp_path):
    listing = CliRunner().invoke(main, ["models", "--state-dir", state_dir, "--json"]).stdout
    expected = json.loads(listing.splitlines()[-1])["scores"]
    record = json.loads(run_evaluate(state_dir, "--json", "--report", tmp_path / "report.html"))
    assert (record["version"], record["split"], record["trained_samples"]) == (2, "test", 0)
    assert (record["mae"], record["rmse"]) == pytest.approx((expected["mae"], expected["rmse"]), rel=1e-4)
    assert (tmp_path / "report.html").read_text().count("<figure>") == 24


def test_copy_of_training_data_is_reported_as_trained_on(state_dir, tmp_path):
    assert "metrics are optimistic" in run_evaluate(state_dir, "--data", write_table(tmp_path / "copy.csv", 300))


def test_errors_name_cause(state_dir, tmp_path):
    unlabeled_path = write_csv(tmp_path / "unlabeled.csv", FEATURES, [[0, 0]])
    assert "has no labels" in run_evaluate(state_dir, "--model-version", 1, "--data", unlabeled_path, exit_code=1)
    assert "available: 1, 2" in run_evaluate(state_dir, "--model-version", 3, exit_code=1)
    assert "cannot write" in run_evaluate(state_dir, "--report", tmp_path / "missing/report.html", exit_code=1)


def test_report_shows_mislabeled_image_first(browser, tmp_path):
    data_path = write_stripe_images(tmp_path, "a", 90)
    train_version(tmp_path, make_image_task(), data_path)
    arrays = make_stripe_images("a", 90)
    arrays["y_test"][3] = 2
    np.savez(tmp_path / "new.npz", **arrays)
    run_evaluate(tmp_path, "--data", tmp_path / "new.npz", "--report", report_path := tmp_path / "report.html")

    image = open_report(browser, report_path).locator("figure img").first
    assert image.evaluate("image => image.naturalWidth") == 8
    pixels = Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2])))
    np.testing.assert_array_equal(pixels, arrays["x_test"][3])
    assert stat.S_IMODE(report_path.stat().st_mode) == 0o600

    data_path.unlink()
    assert "30 test samples saved with this version" in run_evaluate(tmp_path)


def test_report_shows_markup_in_texts_classes_and_file_names_as_text(browser, tmp_path):
    classes = ["good", MARKUP]
    task = parse_task({"data": {"kind": "text", "shape": [32], "classes": classes}, "model": {"name": "transformer"}})
    rows = [[f"{word} number {index}", label] for index in range(20) for word, label in zip("ab", classes, strict=True)]
    train_version(
        tmp_path, task.with_overrides(rounds={"count": 1}), write_csv(tmp_path / "a.csv", ["text", "label"], rows)
    )
    text = f"Keep <script>alert(1)</script> {MARKUP}"
    data_path = write_csv(tmp_path / "<b>new.csv", ["text", "label"], [[text, label] for label in classes])
    run_evaluate(tmp_path, "--data", data_path, "--report", tmp_path / "report.html")

    page = open_report(browser, tmp_path / "report.html")
    assert page.locator("blockquote").all_inner_texts() == [text]
    assert MARKUP in page.locator("th").all_inner_texts()
    assert "<b>new.csv" in page.locator("figcaption").inner_text()
    assert page.locator("script, img, b").count() == 0


def test_previews_decode_table_rows_series_and_word_sequences():
    table = DataConfig(
        kind="table", features=["a", "shift", "b"], categories={"shift": ["day", "night"]}, classes=CLASSES
    )
    (preview,) = build_previews(table, [np.array([1.5, 0, 1, np.nan], np.float32)], None)
    assert preview.cells == [("a", "1.5"), ("shift", "night"), ("b", "-")]

    series = DataConfig(kind="series", shape=[1, 4096], features=["x"], classes=CLASSES)
    (preview,) = build_previews(series, [5 * np.eye(1, 4096, 1001)], None)
    ((caption, points),) = preview.plots
    assert caption == "x: 0 to 5" and points.count(",0.0") == 1  # the one-sample spike reaches the top

    words = DataConfig(kind="text", shape=[8], vocabulary=["good", "morning"])
    (preview,) = build_previews(words, [words.create_decoder().convert_sample("Good gray morning")], None)
    assert preview.text == "good [?] morning ____"
