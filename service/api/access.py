"""Who may call: the holder of a key or, where there are no keys, a program on this machine."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence

from starlette.exceptions import HTTPException

_HOST = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([a-z0-9.]+))(?::[0-9]+)?")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, keys: Sequence[str]) -> None:
        # Digests have one length, so a comparison's time says nothing of a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._last_local_host: bytes | None = None

    def check(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        if not self._digests:
            self._check_local(headers.get(b"host", b"").lower(), headers.get(b"origin"))
        elif path.startswith("/v1"):
            self._check_key(headers.get(b"authorization", b""))

    def _check_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        if scheme.lower() != b"bearer":
            detail = "this service needs an API key: send the header Authorization: Bearer KEY"
        elif not matches:
            detail = "the API key is not one of this service's"
        else:
            return
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    def _check_local(self, host: bytes, origin: bytes | None) -> None:
        """A page can reach loopback by its own name (DNS rebinding) or from its own origin."""
        if host != self._last_local_host:
            parsed = _HOST.fullmatch(host)
            name = (parsed[1] or parsed[2]).decode() if parsed else ""
            if name != "localhost" and not is_loopback(name):
                raise HTTPException(
                    403,
                    "without API keys the Host header must be localhost or a loopback address; "
                    "start the service with --api-keys to reach it by another name",
                )
            self._last_local_host = host
        if origin is not None and origin.lower() not in (b"http://" + host, b"https://" + host):
            raise HTTPException(403, "without API keys, pages from another Origin are refused")
