"""uvicorn's HTTP protocol, with short cuts for reading bodies.

ASGI copies a body twice more and wakes a task for every chunk, which takes longer than the socket
and the kernel together. Under another server these go unused, and nothing else changes.
"""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kernelmill.wire import Filler

# While a request's scope has a Filler under this key, its body goes there and not to `receive`.
FILLER_KEY = "kernelmill.filler"
# In the scope once the whole body is in, so that reading it needs no timer.
ARRIVED_KEY = "kernelmill.arrived"


class FillingProtocol(HttpToolsProtocol):
    def on_body(self, body: bytes) -> None:
        filler = self.scope.get(FILLER_KEY)
        if isinstance(filler, Filler):
            body = bytes(filler.feed(body))
            if filler.missing_bytes:
                return
        super().on_body(body)  # Even when empty, this wakes `receive`.

    def on_message_complete(self) -> None:
        self.scope[ARRIVED_KEY] = True  # type: ignore[literal-required]
        super().on_message_complete()
