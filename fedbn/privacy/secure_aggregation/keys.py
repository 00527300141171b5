"""Key agreement (X25519 and HKDF-SHA256), authenticated encryption (ChaCha20-Poly1305) and signatures (Ed25519).

A private key is any `SECRET_BYTES` random bytes. Functions raise `ValueError` for an invalid key or ciphertext.
"""

import secrets

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedbn.privacy.secure_aggregation.messages import SECRET_BYTES

_NONCE_BYTES = 12


def generate_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


def get_agreement_key(private_key: bytes) -> bytes:
    """Return the X25519 public key of `private_key`."""
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def derive_shared_keys(private_key: bytes, public_keys: dict[str, bytes], context: bytes) -> dict[str, bytes]:
    """Return the symmetric key for `context` that the owner of `private_key` shares with each of `public_keys`."""
    local_key = X25519PrivateKey.from_private_bytes(private_key)
    return {
        peer_id: HKDF(hashes.SHA256(), SECRET_BYTES, None, context).derive(
            local_key.exchange(X25519PublicKey.from_public_bytes(public_key))
        )
        for peer_id, public_key in public_keys.items()
    }


def encrypt_message(key: bytes, plaintext: bytes, associated_data: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, plaintext, associated_data)


def decrypt_message(key: bytes, ciphertext: bytes, associated_data: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(key).decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], associated_data)
    except InvalidTag as error:
        raise ValueError("a ciphertext failed authentication") from error


def get_verification_key(private_key: bytes) -> bytes:
    """Return the Ed25519 public key of `private_key`."""
    return Ed25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def sign_message(private_key: bytes, message: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(private_key).sign(message)


def is_signature_valid(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True
