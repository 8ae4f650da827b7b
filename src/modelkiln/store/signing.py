"""Ed25519 signatures over the index, which holds the hash of every file."""

import base64
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from modelkiln._util import text
from modelkiln.errors import InputError


def _load(path: Path, *, private: bool) -> Any:
    kind = "private" if private else "public"
    try:
        data = text.read_text(path, "key").encode()
    except text.EncodingError as error:
        raise InputError(f"{error} If it is a key in DER, convert it to PEM.") from None
    try:
        key = (
            serialization.load_pem_private_key(data, None)
            if private
            else serialization.load_pem_public_key(data)
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey | Ed25519PublicKey):
        raise InputError(
            f"{path} is not an unencrypted Ed25519 {kind} key in PEM. Make a pair with `openssl "
            "genpkey -algorithm ed25519` and `openssl pkey -pubout`."
        )
    return key


def private_key(path: Path) -> Ed25519PrivateKey:
    key: Ed25519PrivateKey = _load(path, private=True)
    return key


def public_key(path: Path) -> Ed25519PublicKey:
    key: Ed25519PublicKey = _load(path, private=False)
    return key


def _message(index: dict[str, Any]) -> bytes:
    return text.canonical({key: value for key, value in index.items() if key != "signature"})


def sign(index: dict[str, Any], key: Ed25519PrivateKey) -> str:
    return base64.b64encode(key.sign(_message(index))).decode()


def is_signed_by(index: dict[str, Any], key: Ed25519PublicKey) -> bool:
    try:
        key.verify(base64.b64decode(index["signature"]["value"]), _message(index))
    except (InvalidSignature, KeyError, TypeError, ValueError):
        return False
    return True
