"""Checks that the model fits, and leaves the host some memory. On a Spark the GPU and the host share one pool."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import psutil

from ..base.checkpoint import local_folder, missing_weights
from ..base.speculation import setting
from ..kernel.gpu import Gpu
from .engine_settings import KV_CACHE, OptionChange, number
from .findings import Finding

GIB = 1 << 30
_HEADROOM = 8 * GIB  # for the KV cache, the runtime and the host
_PUBLISHED_SIZES = {"gpt-oss-120b": 61 * GIB, "gpt-oss-20b": 13 * GIB}
_SPARK = 121
_UPSTREAMS_FRACTION, _LARGEST_FRACTION = 0.9, 0.7  # of the free memory, for the KV cache


def published_size(model: str) -> int:
    """The size in bytes of a known model's weights, or 0 for any other model."""
    return _PUBLISHED_SIZES.get(model.rstrip("/").rpartition("/")[2], 0)


def shares_memory(gpu: Gpu | None) -> bool:
    """Whether the GPU shares its memory with the host, as only a Spark's does. An unknown GPU is assumed to."""
    return gpu is None or gpu.sm == _SPARK


def memory_for_the_host(engine_settings: Any, known_options: Collection[str]) -> Iterator[OptionChange]:
    """The changes to the KV cache's options that leave the host enough memory.

    Once the weights' files have left the page cache, most of a Spark's memory is free, and the engine would take it.
    """
    cache = setting(engine_settings, KV_CACHE)
    if _LARGEST_FRACTION < (fraction := number(cache, "free_gpu_memory_fraction", _UPSTREAMS_FRACTION)) <= 1:
        reason = f"the GPU shares its memory with the host, which {fraction:g} would leave so little that it can freeze"
        yield OptionChange(f"{KV_CACHE}.free_gpu_memory_fraction", _LARGEST_FRACTION, reason)
    if setting(cache, "host_cache_size") is None and (option := f"{KV_CACHE}.host_cache_size") in known_options:
        yield OptionChange(option, 0, "some releases would otherwise pin half of that memory as a second cache")


def check_memory(model: str, draft: str | None, ranks: int, gpu: Gpu | None) -> Iterable[Finding]:
    memory, measured = psutil.virtual_memory(), _weights_on_disk(model)
    size = measured or published_size(model)
    if not size or not shares_memory(gpu):
        return
    needed = (size + (_weights_on_disk(draft) if draft else 0)) / ranks
    figures = f"The weights take {needed / GIB:.0f} GiB here, and {memory.available / GIB:.0f} GiB is available."
    if needed > memory.total:
        advice = "They exceed all of this machine's memory. Use a smaller model, or more machines."
        yield Finding("memory", "error" if measured and gpu else "warning", figures, advice)
    elif needed + _HEADROOM > memory.available:
        yield Finding("memory", "warning", figures, "Running out can freeze a Spark. Stop other models first.")
    elif needed + _HEADROOM > memory.free:
        advice = (
            "Much of that is page cache. If loading fails, run on the host: sync; echo 3 > /proc/sys/vm/drop_caches"
        )
        yield Finding("memory", "warning", figures, advice)
    else:
        yield Finding("memory", "ok", figures)


def _weights_on_disk(model: str) -> int:
    folder = local_folder(model)
    if not folder or missing_weights(folder):
        return 0
    return sum(file.stat().st_size for file in folder.glob("*.safetensors") if file.exists())
