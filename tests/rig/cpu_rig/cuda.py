"""Makes `cuda` mean the CPU, and stands in for the GPU kernels that the engine calls outside the model's layers."""

import contextlib
import functools
import os
import sys
import time
from types import SimpleNamespace

import torch
from tensorrt_llm._torch.pyexecutor import cuda_graph_runner, py_executor, resource_manager, sampler
from tensorrt_llm._torch.speculative import interface, one_model_sampler

_FACTORIES = ("empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange")
_FACTORIES += tuple(f"{name}_like" for name in _FACTORIES[:4])
_IGNORED = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "set_per_process_memory_fraction")
_GIB = 1 << 30


class Device:
    """Work is queued at once and takes its time afterwards, so the overlap scheduler really overlaps."""

    busy_until = 0.0

    @classmethod
    def work_for(cls, seconds: float) -> None:
        cls.busy_until = max(cls.busy_until, time.monotonic()) + seconds


class _Inert:
    """A stream or a graph: every method succeeds."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: True


class _Event(_Inert):
    _reached_at = 0.0

    def record(self, stream=None):
        self._reached_at = Device.busy_until

    def synchronize(self):
        if (left := self._reached_at - time.monotonic()) > 0:
            time.sleep(left)


def install() -> None:
    _put_tensors_on_the_cpu()
    _fake_the_runtime()
    _fake_the_graphs()
    _fake_the_kernels()


def _put_tensors_on_the_cpu():
    """For the whole process, since a TorchFunctionMode would hold in one thread only."""
    to = torch.Tensor.to

    def on_cpu(make, *args, pin_memory=None, **kwargs):
        if isinstance(device := kwargs.get("device"), int) or str(device).startswith("cuda"):
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    def moved(self, *args, **kwargs):
        """A move between host and device copies. Without the copy, the two tensors would share their memory."""
        if args and isinstance(args[0], (str, torch.device)):
            return to(self, "cpu", *args[1:], **kwargs | {"copy": True})
        return to(self, *args, **kwargs | ({"device": "cpu", "copy": True} if "device" in kwargs else {}))

    for name in _FACTORIES:
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    torch.Tensor.to = moved
    torch.Tensor.cuda = lambda self, *args, **kwargs: self.clone()
    torch.Tensor.pin_memory = lambda self: self


def _fake_the_runtime():
    cuda = torch.cuda
    for name in _IGNORED:
        setattr(cuda, name, lambda *args, **kwargs: None)
    cuda.Stream = cuda.CUDAGraph = cuda.current_stream = _Inert
    cuda.Event = _Event
    cuda.stream = cuda.graph = lambda *args, **kwargs: contextlib.nullcontext()
    gpus = int(os.environ.get("RIG_GPUS", "2"))  # with 1, upstream takes each rank for a machine of its own
    cuda.device_count = sys.modules["tensorrt_llm.llmapi.llm"].get_device_count = lambda: gpus
    cuda.current_device = cuda.memory_reserved = lambda *args: 0
    cuda.is_current_stream_capturing, cuda.get_allocator_backend = lambda: False, lambda: "none"
    cuda.mem_get_info = lambda *args: (50 * _GIB, 120 * _GIB)
    cuda.memory_stats = lambda: {"allocated_bytes.all.current": 70 * _GIB, "allocated_bytes.all.peak": 71 * _GIB}
    py_executor.CUASSERT = lambda result: None


def _fake_the_graphs():
    """A replay runs the Python again, on the tensors and the metadata of the capture."""
    real_capture = cuda_graph_runner.CUDAGraphRunner.capture

    def capture(self, key, forward, inputs, **more):
        captured = {}

        def forward_and_keep(given):
            captured["inputs"] = given
            return forward(given)

        def replay():
            self.graph_outputs[key] = forward(captured["inputs"])

        real_capture(self, key, forward_and_keep, inputs, **more)
        self.graphs[key] = SimpleNamespace(replay=replay, reset=lambda: None)

    cuda_graph_runner.CUDAGraphRunner.capture = capture
    cuda_graph_runner.make_weak_ref = lambda output: output


def _fake_the_kernels():
    """The scripted logits leave one token all the probability, so a draw is an argmax. NumPy's is the quicker."""

    def argmax(logits, *args, **kwargs):
        return torch.from_numpy(logits.numpy().argmax(-1))

    def apply_bitmask(logits, bitmask, token_mask=None, d2t=None):
        shifts = torch.arange(32, dtype=torch.int32)
        for row in token_mask.nonzero().flatten().tolist():
            logits[row].masked_fill_((bitmask[row, :, None] >> shifts & 1).flatten() == 0, float("-inf"))

    torch.ops.trtllm.logits_bitmask = apply_bitmask
    torch.multinomial = lambda probabilities, *args, **kwargs: argmax(probabilities)[:, None]
    interface.cute_argmax = lambda logits: argmax(logits)[:, None].expand(-1, 2)
    one_model_sampler.sampling_batch_spec_dec_one_model = argmax
    sampler.IS_FLASHINFER_AVAILABLE = False  # the stub of that package would pass for it
    resource_manager.KVCacheManager.check_invalid_values_in_kv_cache = lambda *args, **kwargs: False
