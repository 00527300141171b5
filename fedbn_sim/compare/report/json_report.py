"""The output of `fedbn-sim compare --json`: one record for each variant label."""

import msgspec

from fedbn_sim.compare.comparison import Comparison


class _VariantSummary(msgspec.Struct):
    mean: float
    client_means: dict[str, float] = msgspec.field(name="clients")
    std: float = msgspec.field(name="spread")
    seed_means: list[float] = msgspec.field(name="seeds")
    metric_name: str = msgspec.field(name="score")
    bytes_up: int
    bytes_down: int
    shares_norm: bool
    is_recommended: bool = msgspec.field(name="recommended")


class _VariantFailure(msgspec.Struct):
    error: str


def encode_json_report(comparison: Comparison) -> str:
    recommended_result, _ = comparison.recommend_variant()
    records = {
        result.variant.label: _VariantFailure(result.error)
        if result.error
        else _VariantSummary(
            mean=result.compute_mean(),
            client_means=result.client_means,
            std=result.compute_std(),
            seed_means=result.compute_seed_means(),
            metric_name=comparison.metric_name,
            bytes_up=result.bytes_up,
            bytes_down=result.bytes_down,
            shares_norm=result.shares_norm,
            is_recommended=result is recommended_result,
        )
        for result in comparison.results
    }
    return msgspec.json.encode(records).decode()
