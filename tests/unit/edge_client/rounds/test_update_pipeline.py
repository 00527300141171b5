from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from edge_client.rounds.jobs import TrainJob
from edge_client.rounds.update_pipeline import build_update, check_norm_sharing, check_plain_updates, check_signature
from fedbn.codecs.lossless import decode_snapshot
from fedbn.errors import DivergenceError, ModelError, NormSharingError, PlainUpdatesError
from fedbn.manifest import Manifest
from tests.support.fakes import make_fake_signature, make_fake_task

SIGNATURE = make_fake_signature(3)


def build_test_update(*, loss=1.0, weights=(2, 4, 8), running_mean=5.0, secure_aggregation=False):
    local_state = {"bn.mean": np.float32([running_mean]), "bn.var": np.float32([6])}
    metrics = {"accuracy": 50.0, "perplexity": np.inf}
    return build_update(
        Manifest(make_fake_task(secure_aggregation=secure_aggregation), SIGNATURE),
        TrainJob(round_number=1, base_fingerprint="base", last_aggregated_base="", budget_s=1),
        SimpleNamespace(sample_count=20, step_count=4, loss=loss, metrics=metrics, extra_tensors={}),
        trained_tensors={"w": np.float32(weights), **local_state},
        local_state=local_state,
        replica=SimpleNamespace(weights={"w": np.float32([1, 2, 3])}, version=0, fingerprint="base", latest_delta=b""),
        residual={},
    )


def test_build_update_encodes_only_shared_delta_and_finite_metrics():
    update, blob, _ = build_test_update()
    # Decoding rejects a blob that contains values beyond the layout.
    np.testing.assert_array_equal(decode_snapshot(SIGNATURE[:1], blob.data)["w"], [1, 2, 5])
    assert update.metrics == {"loss": 1.0, "accuracy": 50.0}


@pytest.mark.parametrize("overrides", [{"loss": np.nan}, {"weights": (2, np.inf, 8)}, {"running_mean": np.nan}])
@pytest.mark.parametrize("secure_aggregation", [False, True])
def test_build_update_raises_when_value_is_not_finite(overrides, secure_aggregation):
    with pytest.raises(DivergenceError):
        build_test_update(**overrides, secure_aggregation=secure_aggregation)


def test_check_norm_sharing_rejects_fedavg_unless_share_norm_is_set():
    manifest = Manifest(make_fake_task("fedavg"), SIGNATURE)
    check_norm_sharing(manifest, share_norm=True)
    with pytest.raises(NormSharingError, match=r"bn\.mean and 1 more.*--share-norm"):
        check_norm_sharing(manifest, share_norm=False)


@pytest.mark.parametrize(
    ("options", "expected_cause"),
    [({"secure_aggregation": False}, "secure_aggregation = false"), ({"min_clients": 1}, "min_clients = 1")],
)
def test_check_plain_updates_rejects_task_that_exposes_update_unless_allowed(options, expected_cause):
    manifest = Manifest(make_fake_task(**options), SIGNATURE)
    check_plain_updates(manifest, allow_plain_updates=True)
    check_plain_updates(Manifest(make_fake_task("local", **options), SIGNATURE), allow_plain_updates=False)
    with pytest.raises(PlainUpdatesError, match=f"{expected_cause}.*--allow-plain-updates"):
        check_plain_updates(manifest, allow_plain_updates=False)


def test_check_signature_rejects_manifest_that_labels_norm_state_as_weight():
    manifest = Manifest(make_fake_task(), [replace(tensor, role="weight") for tensor in SIGNATURE])
    with pytest.raises(ModelError, match=r"bn\.mean"):
        check_signature(manifest, SIGNATURE)
