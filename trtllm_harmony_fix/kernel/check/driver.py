"""Runs the kernel on the first GPU, through the CUDA driver API."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from .compiler import to_cubin
from .launch import KernelLaunch
from .result import NotChecked


class CudaDevice:
    def __init__(self, handle: Any) -> None:
        attributes = driver.CUdevice_attribute
        major = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.sm: int = 10 * major + minor
        self.name: str = _call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        self._modules: dict[str, Any] = {}
        self._allocations: list[int] = []

    def upload(self, data: bytes) -> int:
        self._allocations.append(address := int(_call("cuMemAlloc", len(data))))
        _call("cuMemcpyHtoD", address, data, len(data))
        return address

    def run(self, ptx: str, launch: KernelLaunch) -> None:
        if ptx not in self._modules:
            self._modules[ptx] = _call("cuModuleLoadData", to_cubin(ptx, self.sm))
        function = _call("cuModuleGetFunction", self._modules[ptx], launch.entry.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, launch.shared_bytes)
        values = [ctypes.create_string_buffer(argument) for argument in launch.arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*launch.grid, *launch.block, launch.shared_bytes)
        _call("cuLaunchKernel", function, *shape, 0, ctypes.addressof(pointers), 0)
        _call("cuCtxSynchronize")

    def download(self, address: int, size: int) -> bytes:
        _call("cuMemcpyDtoH", data := bytearray(size), address, size)
        return bytes(data)

    def free_all(self) -> None:
        while self._allocations:
            _call("cuMemFree", self._allocations.pop())


@contextlib.contextmanager
def first_device() -> Iterator[CudaDevice]:
    try:
        _call("cuInit", 0)
    except (RuntimeError, NotChecked) as error:  # RuntimeError means that no driver is installed
        raise NotChecked(f"no GPU can be used here ({error})") from error
    handle = _call("cuDeviceGet", 0)
    context = _call("cuDevicePrimaryCtxRetain", handle)
    try:
        _call("cuCtxSetCurrent", context)
        yield CudaDevice(handle)
    finally:
        _call("cuDevicePrimaryCtxRelease", handle)  # this also frees the modules and the memory


def _call(function: str, *arguments: Any) -> Any:
    failure, *values = getattr(driver, function)(*arguments)
    if failure:
        raise NotChecked(f"{function} failed with {failure.name}")
    return values[0] if values else None
