"""The HTML report of a comparison: one self-contained file that loads no external resources."""

import statistics
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from fedbn.storage.atomic import atomic_write
from fedbn_sim.compare.comparison import Comparison
from fedbn_sim.compare.covariate_shift import CovariateShift
from fedbn_sim.compare.report import chart as chart_layout
from fedbn_sim.compare.report.chart import Chart, build_line_chart
from fedbn_sim.compare.report.table import build_table_rows, format_caption, format_metric_name
from fedbn_sim.compare.trial import TrialResult


def write_html_report(comparison: Comparison, path: Path) -> None:
    template_text = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(template_text)
    recommended_result, recommendation = comparison.recommend_variant()
    first_trials = {result.variant.label: result.trial_results[0] for result in comparison.successful_results}
    shift_charts = [*_build_shift_charts(first_trials), _build_first_layer_chart(first_trials)]
    html = template.render(
        task=comparison.task,
        caption=format_caption(comparison),
        rows=build_table_rows(comparison),
        recommended_label=recommended_result and recommended_result.variant.label,
        recommendation=recommendation,
        failed_results=comparison.failed_results,
        learning_chart=_build_learning_chart(first_trials, comparison.metric_name),
        shift_charts=[chart for chart in shift_charts if chart],
        layout=chart_layout,
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def _build_learning_chart(trials: dict[str, TrialResult], metric_name: str) -> Chart | None:
    return build_line_chart(
        f"Mean {format_metric_name(metric_name)}",
        "The model after each round, without fine-tuning, for the first seed and a sample of the test rows.",
        "round",
        {label: trial.learning_curve for label, trial in trials.items()},
    )


def _build_shift_charts(trials: dict[str, TrialResult]) -> list[Chart | None]:
    def build_chart(
        title: str, caption: str, get_layer_values: Callable[[CovariateShift], dict[str, float]]
    ) -> Chart | None:
        series = {
            label: {
                round_number: 100 * statistics.fmean(layer_values.values())
                for round_number, shift in trial.covariate_shifts.items()
                if (layer_values := get_layer_values(shift))
            }
            for label, trial in trials.items()
        }
        return build_line_chart(title, f"Standard deviation across clients of {caption}", "round", series)

    return [
        build_chart(
            "Channel means",
            "the running means, in percent of the channel's standard deviation, averaged over layers.",
            lambda shift: shift.running_means,
        ),
        build_chart(
            "Channel standard deviations",
            "the running standard deviations, in percent of their mean, averaged over layers.",
            lambda shift: shift.running_stds,
        ),
        build_chart(
            "Weight norms",
            "each filter's norm after local training, in percent of its mean, averaged over layers.",
            lambda shift: shift.weight_norms,
        ),
    ]


def _build_first_layer_chart(trials: dict[str, TrialResult]) -> Chart | None:
    """Plot each client's first-layer standard deviations for the first of `trials` that has a BatchNorm layer."""
    for label, trial in trials.items():
        if any(trial.first_layer_stds.values()):
            channel_sums = [sum(channel_stds) for channel_stds in zip(*trial.first_layer_stds.values(), strict=True)]
            channel_order = sorted(range(len(channel_sums)), key=channel_sums.__getitem__)
            series = {
                client_id: {rank: stds[channel] for rank, channel in enumerate(channel_order, 1)}
                for client_id, stds in trial.first_layer_stds.items()
            }
            caption = (
                f"Each client's running standard deviation under {label}, after the last round. "
                "Differences between clients indicate covariate shift in the inputs."
            )
            return build_line_chart("The first BatchNorm layer", caption, "channel, by ascending value", series)
    return None
