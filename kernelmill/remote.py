"""A client's handles on the tensors that a service keeps for it."""

import atexit
import collections
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator

from kernelmill import wire
from kernelmill.arrays import Array
from kernelmill.bodies import Json
from kernelmill.connection import Connection
from kernelmill.errors import KernelmillError, RequestError
from kernelmill.tensors import KeptTensor

# How long a collected tensor waits for a request to carry its id, before it gets one of its own.
_LINGER_SECONDS = 0.5
_MOST_PER_REQUEST = 256


class RemoteTensor(KeptTensor):
    def __init__(self, tensors: "RemoteTensors", described: Json) -> None:
        dtype, shape = wire.numpy_dtype(described["dtype"]), tuple(described["shape"])
        super().__init__(dtype, shape, described["device"])
        self.id: str = described["tensor"]
        self.worker: str = described["worker"]
        self._tensors = tensors

    def numpy(self) -> Array:
        array: Array = self._tensors.connection.tensors("GET", f"v1/tensors/{self.id}")[1][0]
        return array

    def delete(self) -> None:
        self._tensors.delete(self.id)


class RemoteTensors:
    """Frees one client's tensors once they are collected, at no cost to a loop of calls."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._pid = os.getpid()
        self._live: set[str] = set()
        self._collected: collections.deque[str] = collections.deque()
        # True wakes the freeing thread, and False ends it. Unlike an Event, a SimpleQueue is
        # safe to use from a finalizer, which may interrupt any code.
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # This is held for as long as a thread runs `_free_lingering`.
        self._has_thread = threading.Lock()

    def adopt(self, described: Json) -> RemoteTensor:
        self._forget_parents_tensors()
        tensor = RemoteTensor(self, described)
        self._live.add(tensor.id)
        weakref.finalize(tensor, self._collect, tensor.id).atexit = False
        if self._has_thread.acquire(blocking=False):
            atexit.register(self.close)
            threading.Thread(target=self._free_lingering, name="kernelmill", daemon=True).start()
        return tensor

    @contextlib.contextmanager
    def collected(self) -> Iterator[list[str]]:
        """Ids for a request's `free`. They are offered again if the request fails."""
        self._forget_parents_tensors()
        ids: list[str] = []
        with contextlib.suppress(IndexError):
            while len(ids) < _MOST_PER_REQUEST:
                ids.append(self._collected.popleft())
        try:
            yield ids
        except BaseException:
            self._collected += ids
            self._wake.put(True)
            raise

    def delete(self, tensor_id: str) -> None:
        with contextlib.suppress(RequestError):  # It is gone already.
            self.connection.read("DELETE", f"v1/tensors/{tensor_id}")
        self._live.discard(tensor_id)
        self._wake.put(True)

    def close(self) -> None:
        """Free every tensor. If the service cannot be told, they expire there."""
        self._forget_parents_tensors()
        atexit.unregister(self.close)
        self._wake.put(False)
        for tensor_id in list(self._live):
            self._collect(tensor_id)
        self._free_collected()

    def _collect(self, tensor_id: str) -> None:
        if tensor_id in self._live:
            self._live.discard(tensor_id)
            self._collected.append(tensor_id)
            if self._wake.empty():
                self._wake.put(True)

    def _free_lingering(self) -> None:
        """Free the collected tensors that no request has carried.

        This ends when there are no tensors, so that an idle client holds no thread.
        """
        while self._wake.get():
            oldest = None
            with contextlib.suppress(IndexError):
                # While requests keep taking the oldest id, none needs a request of its own.
                while oldest != (oldest := self._collected[0]):
                    time.sleep(_LINGER_SECONDS)
                self._free_collected()
            if not (self._live or self._collected):
                atexit.unregister(self.close)
                self._has_thread.release()
                # A tensor may have come just now, and found the lock still held.
                if not (self._live and self._has_thread.acquire(blocking=False)):
                    return
                atexit.register(self.close)

    def _free_collected(self) -> None:
        # A RuntimeError is httpx's for a client that another thread has closed.
        with contextlib.suppress(KernelmillError, RuntimeError, IndexError):
            while True:
                self.delete(self._collected.popleft())

    def _forget_parents_tensors(self) -> None:
        """A forked child may use its parent's tensors, but must not free them."""
        if self._pid != os.getpid():
            self._pid, self._has_thread = os.getpid(), threading.Lock()
            self._live.clear()
            self._collected.clear()
