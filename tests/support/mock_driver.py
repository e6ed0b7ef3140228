"""Stands in for `cuda.bindings.driver`, by the CUDA Driver API's manual. The interpreter runs its kernels."""

import ctypes
import functools
import re

from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUresult

from support.ptx import Interpreter, PtxError
from trtllm_harmony_fix.kernel.check.launch import Launch

_DEVICE, _CONTEXT = "device 0", "its primary context"
_DEFAULT_SHARED_LIMIT, _SHARED_LIMIT = 48 << 10, 99 << 10


class Failure(Exception):
    """Holds the end of a CUresult's name."""


def _require(condition, otherwise):
    if not condition:
        raise Failure(otherwise)


def _api(*, needs_context=True):
    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            try:
                _require(method.__name__ not in self.failures, self.failures.get(method.__name__))
                _require(self.is_initialised or method.__name__ == "cuInit", "NOT_INITIALIZED")
                _require(not needs_context or (self.current and self.references), "INVALID_CONTEXT")
                _require(not (needs_context and self.fault), self.fault)  # a kernel's fault spoils the context
                value = method(self, *arguments)
            except Failure as failure:
                return (getattr(CUresult, f"CUDA_ERROR_{failure}"), None)
            return (CUresult.CUDA_SUCCESS,) if value is None else (CUresult.CUDA_SUCCESS, value)

        return call

    return decorate


class MockDriver:
    CUdevice_attribute, CUfunction_attribute = CUdevice_attribute, CUfunction_attribute

    def __init__(self):
        self.failures = {}  # from a function's name to its error
        self.ptx_of = {}  # each cubin that may be loaded
        self.is_initialised, self.references, self.current, self.fault = False, 0, None, None
        self.allocations, self._shared_limits, self._interpreter = {}, {}, Interpreter()

    @_api(needs_context=False)
    def cuInit(self, flags):
        _require(flags == 0, "INVALID_VALUE")
        self.is_initialised = True

    @_api(needs_context=False)
    def cuDeviceGet(self, ordinal):
        _require(ordinal == 0, "INVALID_DEVICE")
        return _DEVICE

    @_api(needs_context=False)
    def cuDeviceGetName(self, length, device):
        _require(device == _DEVICE, "INVALID_DEVICE")
        return b"Mock GB10\0".ljust(length)

    @_api(needs_context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        _require(device == _DEVICE, "INVALID_DEVICE")
        return {"MAJOR": 12, "MINOR": 1}[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")]

    @_api(needs_context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        _require(device == _DEVICE, "INVALID_DEVICE")
        self.references += 1
        return _CONTEXT

    @_api(needs_context=False)
    def cuDevicePrimaryCtxRelease(self, device):
        _require(device == _DEVICE and self.references, "INVALID_CONTEXT")
        self.references -= 1

    @_api(needs_context=False)
    def cuCtxSetCurrent(self, context):
        _require(context == _CONTEXT, "INVALID_CONTEXT")
        self.current = context

    @_api()
    def cuMemAlloc(self, size):
        _require(size > 0, "INVALID_VALUE")
        self.allocations[address := self._interpreter.upload(b"\xff" * size)] = size
        return address

    @_api()
    def cuMemFree(self, address):
        _require(self.allocations.pop(address, None), "INVALID_VALUE")

    @_api()
    def cuMemcpyHtoD(self, address, data, size):
        _require(size <= self.allocations.get(address, 0), "INVALID_VALUE")
        self._interpreter.overwrite(address, data[:size])

    @_api()
    def cuMemcpyDtoH(self, buffer, address, size):
        _require(size <= self.allocations.get(address, 0), "INVALID_VALUE")
        memoryview(buffer)[:size] = self._interpreter.download(address, size)

    @_api()
    def cuModuleLoadData(self, image):
        _require(image.startswith(b"\x7fELF") and image in self.ptx_of, "INVALID_IMAGE")
        return self.ptx_of[image]

    @_api()
    def cuModuleGetFunction(self, module, name):
        _require(f".entry {name.decode()}(" in module, "NOT_FOUND")
        return module, name.decode()

    @_api()
    def cuFuncSetAttribute(self, function, attribute, value):
        _require(attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "INVALID_VALUE")
        _require(value <= _SHARED_LIMIT, "INVALID_VALUE")
        self._shared_limits[function] = value

    @_api()
    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        _require(shared_bytes <= self._shared_limits.get(function, _DEFAULT_SHARED_LIMIT), "INVALID_VALUE")
        _require(stream == extra == 0, "INVALID_VALUE")
        ptx, entry = function
        declared = re.findall(rf"\.param.* \.[a-z](\d+) .*{entry}_param_\d+(?:\[(\d+)\])?,?\n", ptx)
        pointers = (ctypes.c_void_p * len(declared)).from_address(parameters)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        arguments = list(map(ctypes.string_at, pointers, sizes))
        try:
            self._interpreter.run(ptx, Launch(entry, (gx, gy, gz), (bx, by, bz), shared_bytes, arguments))
        except PtxError as error:
            if "outside" not in str(error):
                raise
            self.fault = "ILLEGAL_ADDRESS"  # a launch is asynchronous, so the next call reports it

    @_api()
    def cuCtxSynchronize(self):
        pass
