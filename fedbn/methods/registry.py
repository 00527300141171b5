"""The registry of methods, keyed by `method.name`."""

from fedbn.config.method import MethodConfig
from fedbn.errors import FedbnError, suggest_choice
from fedbn.methods import (
    fbn,
    fbn_robust,
    fedavg,
    fedbn,
    fedper,
    fedprox,
    fedrep,
    fedwon,
    fixbn,
    local,
    partialfed,
    silobn,
    static_bn,
)
from fedbn.methods.base import Method

METHODS: dict[str, type[Method]] = {
    "fedbn": fedbn.FedBN,
    "fedavg": fedavg.FedAvg,
    "local": local.Local,
    "fedprox": fedprox.FedProx,
    "silobn": silobn.SiloBN,
    "fixbn": fixbn.FixBN,
    "static-bn": static_bn.StaticBN,
    "fedper": fedper.FedPer,
    "fedrep": fedrep.FedRep,
    "partialfed": partialfed.PartialFed,
    "fbn": fbn.FBN,
    "fbn-robust": fbn_robust.RobustFBN,
    "fedwon": fedwon.FedWon,
}


def validate_method_config(config: MethodConfig) -> None:
    """Raise `FedbnError` if `config.name` is not registered, or if `config` sets an option of another method."""
    if config.name not in METHODS:
        raise FedbnError(f"method.name: {config.name!r:.60} is not known, {suggest_choice(config.name, METHODS)}")
    for key, field in MethodConfig.model_fields.items():
        method_names = [name for name, method_class in METHODS.items() if key in method_class.option_keys]
        if method_names and config.name not in method_names and getattr(config, key) != field.default:
            raise FedbnError(
                f"method: {key} is an option of {' and '.join(method_names)}, not of {config.name}: remove it"
            )
