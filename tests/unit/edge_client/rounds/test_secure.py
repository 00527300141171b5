"""Requests that a client must decline."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.provisioning.certificates import create_authority, issue_broker_certificate, issue_client_certificate
from fedbn.privacy.identity import Identity
from fedbn.privacy.secure_aggregation.messages import (
    AdvertiseKeys,
    ConfirmSurvivors,
    DeclineError,
    MaskInput,
    ShareKeys,
    Unmask,
)
from fedbn.transfer import Blob
from tests.support.fakes import make_fake_task, make_server_state
from tests.support.identities import make_identity
from tests.support.secure_harness import ATTEMPT_ID, SecureHarness


def make_harness(identities=None, min_clients=2):
    state = make_server_state(make_fake_task(min_clients=min_clients), 4000)
    return SecureHarness(state, dict.fromkeys("abcde", ({"w": np.ones(4000)}, 10, 1)), identities)


def assert_declined(harness, request, reason, message):
    with pytest.raises(DeclineError, match=message) as exception_info:
        harness.send_request("a", request)
    assert exception_info.value.reason == reason


def select_keys(mapping, keys):
    return {key: mapping[key] for key in keys}


def make_harness_with_shares():
    harness = make_harness()
    harness.group.request_shares()
    harness.run_phase()
    harness.group.request_inputs()
    return harness


@pytest.mark.parametrize(("min_clients", "member_ids"), [(2, "a"), (4, "abc")])
def test_membership_is_declined_when_smaller_than_min_clients(min_clients, member_ids):
    harness = make_harness(min_clients=min_clients)
    request = ShareKeys(ATTEMPT_ID, select_keys(harness.membership, member_ids))
    assert_declined(harness, request, "invalid", f"{len(member_ids)} devices, expected {min_clients}")


def test_membership_is_declined_when_it_repeats_or_replaces_keys():
    harness = make_harness()
    membership = harness.membership
    assert_declined(harness, ShareKeys(ATTEMPT_ID, membership | {"b": membership["a"]}), "invalid", "a key twice")
    assert_declined(
        harness, ShareKeys(ATTEMPT_ID, membership | {"a": make_harness().membership["a"]}), "lost", "current keys"
    )
    low_order_key = replace(membership["b"], encryption_key=bytes(32))
    assert_declined(harness, ShareKeys(ATTEMPT_ID, membership | {"b": low_order_key}), "invalid", "shared key")


def test_repeated_request_gets_same_reply_and_changed_request_is_declined():
    harness = make_harness()
    request = ShareKeys(ATTEMPT_ID, harness.membership)
    assert harness.send_request("a", request) == harness.send_request("a", request)
    assert_declined(harness, ShareKeys(ATTEMPT_ID, select_keys(harness.membership, "abc")), "invalid", "has changed")
    harness = make_harness_with_shares()
    request = harness.get_request("a")
    assert harness.send_request("a", request) == harness.send_request("a", request)
    assert_declined(harness, MaskInput(ATTEMPT_ID, select_keys(request.ciphertexts, "bc")), "invalid", "has changed")


def test_masking_is_declined_when_shares_are_too_few_or_not_from_their_sender():
    harness = make_harness_with_shares()
    ciphertexts = harness.get_request("a").ciphertexts
    assert_declined(harness, MaskInput(ATTEMPT_ID, select_keys(ciphertexts, "b")), "invalid", "fewer than 3")
    reflected = ciphertexts | {"b": harness.get_request("b").ciphertexts["a"]}
    assert_declined(harness, MaskInput(ATTEMPT_ID, reflected), "invalid", "failed authentication")


def test_masking_is_declined_when_peers_trained_from_other_inputs():
    harness = make_harness()
    harness.participants["a"] = dataclasses.replace(harness.participants["a"], training_digest="other")
    del harness.sessions["a"]
    membership = harness.membership | {
        "a": harness.send_request("a", AdvertiseKeys(ATTEMPT_ID, harness.state.metadata.fingerprint))
    }
    shares = {client_id: harness.send_request(client_id, ShareKeys(ATTEMPT_ID, membership)) for client_id in membership}
    ciphertexts = {client_id: shares[client_id].ciphertexts["a"] for client_id in "bcde"}
    assert_declined(harness, MaskInput(ATTEMPT_ID, ciphertexts), "invalid", "failed authentication")


def test_masking_is_declined_when_update_has_changed_since_keys_were_made():
    harness = make_harness_with_shares()
    harness.participants["a"] = dataclasses.replace(harness.participants["a"], summand_blob=Blob.from_bytes(b"other"))
    assert_declined(harness, harness.get_request("a"), "lost", "trained again")


def test_masking_is_declined_when_repeated_with_another_encoding():
    harness = make_harness_with_shares()
    request = harness.get_request("a")
    harness.send_request("a", request)
    harness.codec.is_closed_form = True  # changes the word size, as another manifest could
    assert_declined(harness, request, "lost", "cannot reproduce")


def test_masked_input_is_uniform_and_differs_between_attempts():
    inputs = []
    for harness in (make_harness_with_shares(), make_harness_with_shares()):
        inputs.append(np.frombuffer(harness.send_request("a", harness.get_request("a")).masked_words, np.uint8))
    assert np.unpackbits(inputs[0]).reshape(-1, 32).mean(axis=0) == pytest.approx(0.5, abs=0.06)
    assert (inputs[0] == inputs[1]).mean() < 0.01


@pytest.mark.parametrize(
    ("survivor_ids", "message"), [("ab", "2 devices, expected 3"), ("bcd", "not among"), ("abx", "sent no shares")]
)
def test_confirmation_is_declined_when_survivors_are_invalid(survivor_ids, message):
    harness = make_harness()
    harness.collect_inputs()
    assert_declined(harness, ConfirmSurvivors(ATTEMPT_ID, frozenset(survivor_ids)), "invalid", message)


def test_shares_are_revealed_only_for_one_confirmed_set_of_survivors():
    harness = make_harness()
    harness.collect_inputs(absent_ids="e")
    harness.run_phase()
    request = harness.get_request("a")
    few_signatures = select_keys(request.signatures, "ab") | {"c": request.signatures["a"]}
    assert_declined(harness, replace(request, signatures=few_signatures), "invalid", "2 devices confirmed")
    reply = harness.send_request("a", request)
    assert (sorted(reply.seed_shares), sorted(reply.key_shares)) == (list("abcd"), ["e"])
    assert_declined(harness, Unmask(ATTEMPT_ID, frozenset("abc"), request.signatures), "invalid", "has changed")
    assert_declined(harness, AdvertiseKeys("b2", harness.state.metadata.fingerprint), "spent", "confirmed sum")


def test_keys_are_accepted_only_with_certificate_of_same_fleet_and_client():
    authority = create_authority()
    identities = {client_id: make_identity(authority, client_id) for client_id in "abcde"}
    harness = make_harness(identities)
    substituted = replace(harness.membership["b"], mask_key=make_harness().membership["b"].mask_key)
    request = ShareKeys(ATTEMPT_ID, harness.membership | {"b": substituted})
    assert_declined(harness, request, "unauthenticated", "the keys of 'b'")
    harness.collect_inputs()
    assert len(harness.apply_sum()) == 5
    for identity in (
        None,
        identities["c"],
        make_identity(authority, "coordinator"),
        make_identity(create_authority(), "b"),
    ):
        harness = make_harness(identities | {"b": identity})
        assert_declined(harness, ShareKeys(ATTEMPT_ID, harness.membership), "unauthenticated", "the keys of 'b'")


@pytest.mark.parametrize("name", ["coordinator", "fedbn-edge broker"])
def test_certificate_of_coordinator_or_broker_is_not_accepted_for_member(name):
    authority = create_authority()
    key_pair = (
        issue_broker_certificate(authority, ["localhost"])
        if "broker" in name
        else issue_client_certificate(authority, name)
    )
    identities = {
        "a": make_identity(authority, "a"),
        name: Identity(authority.certificate, key_pair.certificate, key_pair.key),
    }
    updates = dict.fromkeys(identities, ({"w": np.ones(2)}, 10, 1))
    harness = SecureHarness(make_server_state(make_fake_task(), 2), updates, identities)
    assert_declined(harness, ShareKeys(ATTEMPT_ID, harness.membership), "unauthenticated", f"the keys of '{name}'")
