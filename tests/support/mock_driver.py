"""A libcuda.so.1 written from the CUDA Driver API's manual, for the real cuda-python to call.

The interpreter runs its kernels.
"""

import ctypes
import re
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from support.ptx import Interpreter, PtxError
from trtllm_harmony_fix.kernel.check.launch import KernelLaunch

ERRORS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_IMAGE": 200,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "NOT_FOUND": 500,
    "ILLEGAL_ADDRESS": 700,
    "UNKNOWN": 999,
}
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute's names for the compute capability
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_CONTEXT = 0xC0
_DEFAULT_SHARED_LIMIT, _SHARED_LIMIT = 48 << 10, 99 << 10
_SHIM = """
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* status) {
    *function = find(name);
    if (status) *status = !*function;
    return 0;
}"""


class Library:
    """cuda-python looks its functions up once, so a process has one of these. They call whichever `driver` is set."""

    def __init__(self, folder):
        build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
        subprocess.run(build, input=_SHIM, text=True, check=True)
        self.driver = None
        self._functions = {name.encode(): self._function(name) for name in vars(MockDriver) if name.startswith("cu")}
        addresses = {name: ctypes.cast(function, c_void_p).value for name, function in self._functions.items()}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
        shim = ctypes.CDLL(folder / "libcuda.so.1")
        c_void_p.in_dll(shim, "find").value = ctypes.cast(self._find, c_void_p).value

    def _function(self, name):
        prototype = ctypes.CFUNCTYPE(c_int, *getattr(MockDriver, name).parameters)
        return prototype(lambda *arguments: self.driver.call(name, arguments))


class Failure(Exception):
    """Holds a key of ERRORS."""


def _require(condition, otherwise):
    if not condition:
        raise Failure(otherwise)


def _takes(*parameters, needs_context=True):
    def decorate(method):
        method.parameters, method.needs_context = parameters, needs_context
        return method

    return decorate


class MockDriver:
    def __init__(self):
        self.sm = 121
        self.failures = {}  # from a function's name to its error
        self.ptx_of = {}  # each cubin that may be loaded
        self.references, self.allocations = 0, {}
        self.crashes = []  # of the mock itself: an exception cannot pass through C
        self._is_initialised, self._current, self._fault = False, None, None
        self._handles, self._shared_limits, self._interpreter = [None], {}, Interpreter()

    def call(self, name, arguments):
        method = getattr(self, name)
        try:
            _require(name not in self.failures, self.failures.get(name))
            _require(self._is_initialised or name == "cuInit", "NOT_INITIALIZED")
            if method.needs_context:
                _require(self._current and self.references, "INVALID_CONTEXT")
                _require(not self._fault, self._fault)  # a kernel's fault spoils the context
            method(*arguments)
        except Failure as failure:
            return ERRORS[str(failure)]
        except Exception as error:
            self.crashes.append(error)
            return ERRORS["UNKNOWN"]
        return 0

    def _handle(self, value):
        self._handles.append(value)
        return len(self._handles) - 1

    @_takes(c_uint, needs_context=False)
    def cuInit(self, flags):
        _require(flags == 0, "INVALID_VALUE")
        self._is_initialised = True

    @_takes(POINTER(c_int), c_int, needs_context=False)
    def cuDeviceGet(self, device, ordinal):
        _require(ordinal == 0, "INVALID_DEVICE")
        device[0] = 0

    @_takes(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, name, length, device):
        _require(device == 0, "INVALID_DEVICE")
        ctypes.memmove(name, b"Mock GB10\0", min(length, 10))

    @_takes(POINTER(c_int), c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, value, attribute, device):
        _require(device == 0, "INVALID_DEVICE")
        value[0] = {_MAJOR: self.sm // 10, _MINOR: self.sm % 10}[attribute]

    @_takes(POINTER(c_void_p), c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, context, device):
        _require(device == 0, "INVALID_DEVICE")
        self.references += 1
        context[0] = _CONTEXT

    @_takes(c_int, needs_context=False)
    def cuDevicePrimaryCtxRelease(self, device):
        _require(device == 0 and self.references, "INVALID_CONTEXT")
        self.references -= 1

    @_takes(c_void_p, needs_context=False)
    def cuCtxSetCurrent(self, context):
        _require(context == _CONTEXT, "INVALID_CONTEXT")
        self._current = context

    @_takes(POINTER(c_uint64), c_size_t)
    def cuMemAlloc(self, address, size):
        _require(size > 0, "INVALID_VALUE")
        address[0] = self._interpreter.upload(b"\xff" * size)
        self.allocations[address[0]] = size

    @_takes(c_uint64)
    def cuMemFree(self, address):
        _require(self.allocations.pop(address, None), "INVALID_VALUE")

    @_takes(c_uint64, c_void_p, c_size_t)
    def cuMemcpyHtoD(self, address, host, size):
        _require(size <= self.allocations.get(address, 0), "INVALID_VALUE")
        self._interpreter.overwrite(address, ctypes.string_at(host, size))

    @_takes(c_void_p, c_uint64, c_size_t)
    def cuMemcpyDtoH(self, host, address, size):
        _require(size <= self.allocations.get(address, 0), "INVALID_VALUE")
        ctypes.memmove(host, self._interpreter.download(address, size), size)

    @_takes(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, image):
        cubin, ptx = list(self.ptx_of.items())[-1]
        _require(
            ctypes.string_at(image, 4) == b"\x7fELF" and ctypes.string_at(image, len(cubin)) == cubin, "INVALID_IMAGE"
        )
        module[0] = self._handle(ptx)

    @_takes(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        _require(f".entry {name.decode()}(" in self._handles[module], "NOT_FOUND")
        function[0] = self._handle((self._handles[module], name.decode()))

    @_takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        _require(attribute == _MAX_DYNAMIC_SHARED_SIZE_BYTES and value <= _SHARED_LIMIT, "INVALID_VALUE")
        self._shared_limits[function] = value

    @_takes(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        _require(shared_bytes <= self._shared_limits.get(function, _DEFAULT_SHARED_LIMIT), "INVALID_VALUE")
        _require(not stream and not extra, "INVALID_VALUE")
        ptx, entry = self._handles[function]
        declared = re.findall(rf"\.param.* \.[a-z](\d+) .*{entry}_param_\d+(?:\[(\d+)\])?,?\n", ptx)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        arguments = list(map(ctypes.string_at, parameters[: len(sizes)], sizes))
        try:
            self._interpreter.run(ptx, KernelLaunch(entry, (gx, gy, gz), (bx, by, bz), shared_bytes, arguments))
        except PtxError as error:
            if "outside" not in str(error):
                raise
            self._fault = "ILLEGAL_ADDRESS"  # a launch is asynchronous, so the next call reports it

    @_takes()
    def cuCtxSynchronize(self):
        pass
