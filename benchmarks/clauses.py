"""Contract clauses, beside training alone and a TF-IDF linear baseline: python -m benchmarks.clauses DATA

docs/performance.md describes the DATA directory. The task is the one that `fedbn-coordinator init` drafts.
"""

import zlib
from pathlib import Path

import click
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import accuracy_score, recall_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.uses import compare_with_local_training, print_metrics
from coordinator.task_init.infer import draft_task
from coordinator.task_init.options import InitOptions
from fedbn.task import parse_task

VALIDATION_PERIOD = 4


def read_sites(directory: Path, uses_validation: bool) -> dict[str, pd.DataFrame]:
    """Return each site's rows. With `uses_validation`, a quarter of the training contracts replace the test split."""
    sites = {path.stem: pd.read_csv(path) for path in sorted(directory.glob("*.csv"))}
    if uses_validation:
        for name, rows in sites.items():
            sites[name] = rows = rows[rows.split == "train"].copy()
            is_validation = [zlib.crc32(str(name).encode()) % VALIDATION_PERIOD == 0 for name in rows.contract]
            rows.loc[is_validation, "split"] = "test"
    return sites


def score_baseline(sites: dict[str, pd.DataFrame]) -> dict[str, dict[str, float]]:
    """Train one linear SVM on the words and word pairs of all `sites`, and return its metrics at each site."""
    training_rows = pd.concat(sites.values()).query("split == 'train'")
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC(random_state=0))
    model.fit(training_rows.text, training_rows.label)
    metrics = {}
    for name, rows in sites.items():
        test_rows = rows[rows.split == "test"]
        expected, predicted = test_rows.label, model.predict(test_rows.text)
        metrics[name] = {
            "accuracy": 100 * accuracy_score(expected, predicted),
            "balanced_accuracy": 100 * recall_score(expected, predicted, labels=expected.unique(), average="macro"),
        }
    return metrics


@click.command(help=__doc__)
@data_argument
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--validation", "uses_validation", is_flag=True, help="Score held-out training contracts, for tuning.")
def main(data_directory: Path, seed_count: int, uses_validation: bool) -> None:
    sites = read_sites(data_directory / "cuad", uses_validation)
    print_metrics("cuad, TF-IDF per site", [{name: score_baseline({name: rows})[name] for name, rows in sites.items()}])
    print_metrics("cuad, TF-IDF pooled", [score_baseline(sites)])
    with create_temporary_directory() as temporary_directory:
        (directory := temporary_directory / "cuad").mkdir()
        for name, rows in sites.items():
            rows.to_csv(directory / f"{name}.csv", index=False)
        draft = draft_task(directory, InitOptions())
        task = parse_task({"data": draft.inferred.table, "model": {"name": draft.model_name}})
        compare_with_local_training(task, directory, seed_count)


if __name__ == "__main__":
    main()
