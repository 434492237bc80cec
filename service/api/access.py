"""Who may call: the holder of a key or, where there are no keys, a program on this machine."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.types import Scope

from service.system.lanes import NO_KEY, Lane, lane_of

# Every other path needs a key, whether or not a route has it.
_OPEN_PATHS = re.compile(
    r"/(docs|openapi\.json|assets/[^/]+|healthz|readyz|metrics|v2/health/(live|ready))?"
)
_HOST = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([a-z0-9.]+))(?::[0-9]+)?")
_FORWARDING_HEADERS = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-port x-forwarded-prefix "
    b"x-forwarded-proto x-forwarded-server x-real-ip cf-connecting-ip true-client-ip".split()
)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def is_open(path: str) -> bool:
    """Whether the path can be had with no API key."""
    return _OPEN_PATHS.fullmatch(path) is not None


class Caller(NamedTuple):
    lane: Lane
    only_runs: bool = False

    def check_may(self, action: str) -> None:
        """Refuse an action that changes the stored or loaded models, if the key may only run."""
        if self.only_runs:
            raise HTTPException(
                403,
                f"this API key may only run programs and models, and so cannot {action} a model; "
                "use a key from the service's --api-keys",
            )


_ANYONE = Caller(lane_of(NO_KEY))


def _key_tag(key: str) -> str:
    """A name for the key in Redis and workers. It is too short to recover the key from."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"kernelmill lane", 4096, 4).hex()


class Access:
    def __init__(self, keys: Sequence[str], keys_that_only_run: Sequence[str]) -> None:
        # Digests have one length, so a comparison's time says nothing of a key's.
        self._callers = {
            hashlib.sha256(x.encode()).digest(): Caller(
                lane_of(_key_tag(x)), x in keys_that_only_run
            )
            for x in keys
        }
        self._last_local_host: bytes | None = None

    def check(self, scope: Scope, headers: Mapping[bytes, bytes]) -> Caller:
        """Identify the caller, or raise an HTTPException of 401 or 403."""
        if not self._callers:
            _check_not_proxied(scope, headers)
            self._check_local(headers.get(b"host", b"").lower(), headers.get(b"origin"))
        elif not is_open(scope["path"]):
            return self._check_key(headers.get(b"authorization", b""))
        return _ANYONE

    def has_full_access(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether a request for an open path would also be let into the paths that need a key."""
        try:
            return not self._callers or bool(self._check_key(headers.get(b"authorization", b"")))
        except HTTPException:
            return False

    def _check_key(self, authorization: bytes) -> Caller:
        scheme, _, key = authorization.partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        matches = [x for known, x in self._callers.items() if hmac.compare_digest(digest, known)]
        if scheme.lower() != b"bearer":
            detail = "this service needs an API key: send the header Authorization: Bearer KEY"
        elif not matches:
            detail = "the API key is not one of this service's"
        else:
            return matches[0]
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    def _check_local(self, host: bytes, origin: bytes | None) -> None:
        """Refuse other sites' pages, which can reach loopback directly or by DNS rebinding."""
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


def _check_not_proxied(scope: Scope, headers: Mapping[bytes, bytes]) -> None:
    """Refuse a proxied request: a proxy on this machine makes anyone's request look local."""
    if not _FORWARDING_HEADERS.isdisjoint(headers):
        sign = f"has the header {min(_FORWARDING_HEADERS.intersection(headers)).decode()}"
    elif scope["http_version"] == "1.0" and not is_open(scope["path"]):
        sign = "is HTTP/1.0"  # By default, nginx's proxy_pass leaves no other sign.
    else:
        return
    raise HTTPException(
        403,
        f"without API keys, requests through a proxy are refused, and this one {sign}; "
        "start the service with --api-keys",
    )
