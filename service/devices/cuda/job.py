"""One turn on a GPU, and the handles on the buffers and other objects that it makes there."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from compiler.request import Shape
from service.devices.cuda.commands import Channel, CommandQueue
from service.devices.cuda.context import GpuLostError
from service.devices.dlpack import View
from service.system.deadline import Deadline


class Handle:
    """The number of an object in the context. The object is freed when this is dropped."""

    __slots__ = ("_dropped", "generation", "number")

    def __init__(self, number: int, generation: int, dropped: list[int]) -> None:
        self.number = number
        # The device's generation when the object was made, or None once it has been dropped.
        self.generation: int | None = generation
        self._dropped = dropped

    def drop(self) -> None:
        if self.generation is not None:
            self.generation = None
            self._dropped.append(self.number)

    __del__ = drop


class GpuBuffer:
    def __init__(self, handle: Handle, dtype: np.dtype[Any], shape: Shape) -> None:
        self.handle = handle
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize


class BorrowedBuffer(GpuBuffer):
    """Another library's memory, which lasts as long as `lender`."""

    def __init__(self, handle: Handle, view: View, lender: object) -> None:
        super().__init__(handle, view.dtype, view.shape)
        self.address, self._lender = view.address, lender


class GpuJob:
    """The commands of one turn on the GPU, and the objects that they create."""

    def __init__(
        self, channel: Channel, numbers: Iterator[int], dropped: list[int], deadline: Deadline
    ) -> None:
        self.queue = CommandQueue(channel, deadline)
        self.created: list[Handle] = []
        self._numbers, self._dropped = numbers, dropped
        self.generation = channel.generation
        self._has_borrowed = False

    def has(self, handle: Handle | None) -> bool:
        return handle is not None and handle.generation == self.generation

    def create(self, command: str, *arguments: object) -> Handle:
        handle = Handle(next(self._numbers), self.generation, self._dropped)
        self.created.append(handle)
        self.queue.add(command, handle.number, *arguments)
        return handle

    def new_tensor(self, dtype: np.dtype[Any], shape: Shape) -> GpuBuffer:
        nbytes = math.prod(shape) * dtype.itemsize
        return GpuBuffer(self.create("allocate", nbytes, True), dtype, shape)

    def number_of(self, buffer: GpuBuffer) -> int:
        if not self.has(buffer.handle):
            raise GpuLostError("the GPU has failed, and the tensors on it are lost")
        if isinstance(buffer, BorrowedBuffer):
            if not self._has_borrowed:
                self._has_borrowed = True
                self.queue.add("await_intake")
            self.queue.add("borrow", buffer.handle.number, buffer.address, buffer.nbytes)
        return buffer.handle.number

    def free_dropped(self) -> None:
        dropped = self._dropped  # The garbage collector may add to it at any moment.
        if numbers := [dropped.pop() for _ in range(len(dropped))]:
            self.queue.free(numbers)
