"""This machine's cores."""

from service.devices.cpu.device import CpuDevice

__all__ = ["CpuDevice"]
