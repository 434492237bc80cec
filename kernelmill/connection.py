"""HTTP exchanges with a service: its address, its key, retries, and failures as our errors."""

import contextlib
import functools
import ipaddress
import itertools
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import httpx

from kernelmill import wire
from kernelmill.arrays import Array
from kernelmill.errors import (
    DeadlineError,
    KernelmillError,
    ServiceError,
    TransportError,
    error_type,
)

_CONNECT_SECONDS = 10
_PROBLEM = "application/problem+json"


class Connection:
    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retry_seconds: float
    ) -> None:
        base_url = _parse_url(url)
        self.address = str(base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._connect = functools.partial(
            httpx.Client,
            base_url=base_url,
            headers=_authorization(api_key),
            timeout=httpx.Timeout(
                timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
            ),
            # Loading certificates takes longer than a request, and plain HTTP never uses them.
            verify=base_url.scheme == "https",
            # HTTP_PROXY must not take data that is meant for this machine.
            trust_env=base_url.scheme == "https" or not _is_loopback(base_url.host),
        )
        self._clients = {os.getpid(): self._connect()}

    @property
    def _http(self) -> httpx.Client:
        """This process's own client, as a forked child must not read its parent's answers."""
        pid = os.getpid()
        return self._clients.get(pid) or self._clients.setdefault(pid, self._connect())

    @property
    def timeout_with_no_read_limit(self) -> httpx.Timeout:
        return httpx.Timeout(**self._http.timeout.as_dict() | {"read": None})

    def close(self) -> None:
        self._http.close()

    def read(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self.stream(method, path, **options) as response:
            response.read()
            return response

    def tensors(
        self, method: str, path: str, frame: wire.Frame | None = None
    ) -> tuple[dict[str, Any], list[Array]]:
        """An exchange in the binary framing: the answer's JSON, and the arrays that follow it."""
        headers = {**(frame.http_headers if frame else {}), "Accept": wire.MEDIA_TYPE}
        with self.stream(method, path, content=frame, headers=headers) as reply:
            try:
                return wire.read_answer(int(reply.headers[wire.HEADER_LENGTH]), reply.iter_bytes())
            except (KeyError, ValueError) as error:
                raise self._not_an_answer() from error

    def json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        reply = self.read(method, path, **options)
        try:
            return dict(reply.json())
        except ValueError as error:
            raise self._not_an_answer() from error

    def _not_an_answer(self) -> ServiceError:
        return ServiceError(f"the answer from {self.address} is not Kernelmill's")

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A successful answer whose body is still to be read."""
        give_up_at = time.monotonic() + self._retry_seconds
        with self._as_our_errors():
            for attempt in itertools.count():
                with self._http.stream(method, path, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    response.read()
                delay = _retry_delay(response, attempt)
                if delay is None or time.monotonic() + delay > give_up_at:
                    raise self._refusal(response)
                time.sleep(delay)

    @contextlib.contextmanager
    def _as_our_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise TransportError(
                f"cannot reach {self.address} ({error}); is `kernelmill serve` running there?"
            ) from error
        except httpx.TimeoutException as error:
            raise DeadlineError(f"{self.address} was silent for {self._timeout:g} s") from error
        except httpx.RequestError as error:
            raise TransportError(f"the connection to {self.address} broke: {error}") from error

    def _refusal(self, response: httpx.Response) -> KernelmillError:
        status = response.status_code
        problem = response.json() if response.headers.get("content-type") == _PROBLEM else {}
        # Anything but a problem document comes from a proxy, or from some other server.
        foreign = f"{self.address} answered {status} {response.reason_phrase}"
        if response.has_redirect_location:
            foreign += f", to {response.headers['location']}"
        return error_type(status)(
            problem.get("detail", foreign),
            status,
            problem.get("request_id"),
            problem.get("line"),
            problem.get("column"),
        )


def _parse_url(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise ValueError("the service's URL must be like http://127.0.0.1:8000 or https://HOST/PATH")


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    # The key is checked here because httpx's own error would quote it.
    if not all("!" <= character <= "~" for character in key):
        raise ValueError("an API key is printable ASCII with no spaces")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_delay(response: httpx.Response, attempt: int) -> float | None:
    """The seconds to wait before another try, or None if the request should not be sent again.

    A random part is added to Retry-After, so that a crowd of clients does not return together.
    """
    stated = response.headers.get("retry-after", "")
    if response.status_code not in (429, 503) or not stated.isdecimal():
        return None
    return int(stated) + random.uniform(0, 0.25 * min(attempt + 1, 8))
