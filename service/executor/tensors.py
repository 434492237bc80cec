"""Kept tensors, which stay on a device between calls."""

from typing import cast

from kernelmill.arrays import CPU, Array
from kernelmill.tensors import KeptTensor
from service.devices.base import Device, DeviceBuffer
from service.devices.buffers import pool
from service.devices.cuda.device import CudaDevice
from service.devices.cuda.job import GpuBuffer
from service.devices.dlpack import View, capsule_of
from service.errors import NotFoundError
from service.executor.prefixes import Prefix, dense
from service.system.deadline import NO_DEADLINE, Deadline


class DeviceTensor(KeptTensor):
    """`generation` is that of its `home` device when the buffer was made."""

    def __init__(self, home: Device, buffer: DeviceBuffer, generation: int) -> None:
        super().__init__(buffer.dtype, buffer.shape, home.kind)
        self.home = home
        self._buffer: DeviceBuffer | None = buffer
        self._generation = generation

    @property
    def is_lost(self) -> bool:
        return self._generation != self.home.generation

    @property
    def buffer(self) -> DeviceBuffer:
        """Its elements in a dense buffer, which is a copy if the tensor grows in place."""
        return dense(self.backing)

    @property
    def backing(self) -> DeviceBuffer:
        """Its buffer as it is, which is a `Prefix` if the tensor grows in place."""
        if (buffer := self._buffer) is None:
            raise NotFoundError(f"{self} was deleted")
        if self.is_lost:
            raise NotFoundError(f"{self} was lost when its GPU failed")
        return buffer

    def move_to(self, buffer: DeviceBuffer) -> None:
        """Replace its buffer with another that has the same elements."""
        if self._buffer is not None:
            self._buffer = buffer

    def read(self, deadline: Deadline) -> Array:
        """Its value, in an array that must not be changed."""
        return self.home.download([self.buffer], deadline)[0]

    def numpy(self) -> Array:
        array = self.read(NO_DEADLINE)
        return copy_of(array) if self.device == "cpu" else array

    def delete(self) -> None:
        self._buffer = None
        self.home.collect()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.home.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A DLPack capsule. The values are complete, so they are ready on any stream.

        On a GPU the consumer shares its memory, and must not write to that. On the host it gets a
        copy, as from `numpy`, unless it asks for none.
        """
        if copy is False and type(self.backing) is Prefix:
            raise BufferError(f"{self} grows in place, and so can be handed over only as a copy")
        home, where = self.home, tuple(dl_device or self.home.dlpack_device)
        if where == (CPU, 0) and (copy is not False or home.kind == "cpu"):
            array = self.read(NO_DEADLINE) if copy is False else self.numpy()
            view = View(array.ctypes.data, self.dtype, self.shape)
            return capsule_of(view, (CPU, 0), array, max_version, is_copy=copy is not False)
        if where != home.dlpack_device:
            raise BufferError(f"{self} cannot be shared with DLPack's device {where}")
        if not isinstance(home, CudaDevice):
            raise BufferError(
                f'{self} is in another process: use Engine(gpu="auto"), or its .numpy()'
            )
        buffer = cast(GpuBuffer, self.buffer)
        buffer = home.copy(buffer) if copy else buffer
        view, owner = home.lend(buffer), (buffer, home)
        return capsule_of(view, home.dlpack_device, owner, max_version, is_copy=bool(copy))


def copy_of(array: Array) -> Array:
    copy = pool.allocate(array.shape, array.dtype)
    copy[...] = array
    return copy
