"""Fetches the files of a model that TensorRT-LLM loads, and no others, into the Hugging Face cache."""

import contextlib
import glob
import logging
import os
import shutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ..base.checkpoint import is_gpt_oss, local_folder, missing_weights
from ..base.files import READABLE_BY_ALL, write_atomically
from .findings import CannotStart
from .memory import GIB

logger = logging.getLogger(__name__)
_OTHER_WEIGHTS = (".bin", ".pth", ".pt", ".gguf", ".h5", ".msgpack", ".ot", ".onnx", ".tflite")
_LISTING_TIMEOUT = 30  # seconds
_PROGRESS_EVERY = 15.0  # seconds


def download(model: str, revision: str | None = None) -> Path:
    import huggingface_hub as hub

    try:
        listing = hub.model_info(model, revision=revision, timeout=_LISTING_TIMEOUT)
        names = _loaded_files([file.rfilename for file in listing.siblings or ()])
        absent = [name for name in names if not hub.try_to_load_from_cache(model, name, revision=listing.sha)]
        # Sizes are asked for file by file, because a mirror's listing may have none.
        wanted = [hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=listing.sha)) for name in absent]
    except Exception as error:  # its HTTP library, and so its errors, differ by version
        return _from_the_cache(model, revision, error)
    cache, blobs = hub.constants.HF_HUB_CACHE, _repository(model) / "blobs"
    sizes = {str(file.etag): file.size or 0 for file in wanted}
    total = sum(sizes.values())

    def fetched() -> int:
        return sum(_cached_bytes(blobs, digest, size) for digest, size in sizes.items())

    if (needed := total - fetched()) > (free := free_disk()):
        message = f"{model} needs {_size(needed)} more on {socket.gethostname()}, and only {_size(free)} is free."
        raise CannotStart("disk", message, f"Make room in {cache}, or mount a larger disk there.")
    if needed:
        logger.info("Downloading %s of %s. %s is free.", _size(needed), model, _size(free))
    # Given a branch, snapshot_download moves the branch's ref before it has the new files. So an update is fetched by
    # its commit, and the old snapshot stays usable if the download breaks off.
    commit = listing.sha if _complete_snapshot(model, revision) else revision
    try:
        with _progress_in_the_log(lambda: logger.info("%s: %s", model, _bar(fetched(), total))):
            folder = Path(hub.snapshot_download(model, revision=commit, allow_patterns=list(map(glob.escape, names))))
    except Exception as error:
        raise CannotStart("download", f"{model} broke off: {_cause(error)}.", "Start again to go on.") from error
    if absent := [name for name in names if not (folder / name).exists()]:
        raise CannotStart("download", f"{model} broke off before {absent[0]}.", "Start again to go on.")
    _update_ref(folder, revision)
    return folder


def fetch_config(model: object, revision: str | None = None) -> None:
    """Downloads the model's config.json, if that is needed to tell whether the model is gpt-oss.

    The name of a fine-tune may not say so, and it must be known before the weights load.
    """
    if local_folder(model, revision) or os.path.exists(str(model)) or is_gpt_oss(model):
        return
    import huggingface_hub as hub

    try:
        hub.hf_hub_download(str(model), "config.json", revision=revision)
    except Exception as error:  # its HTTP library, and so its errors, differ by version
        logger.warning("The config.json of %s could not be fetched: %s.", model, _cause(error))


def free_disk() -> int:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    return shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free


def _from_the_cache(model: str, revision: str | None, error: Exception) -> Path:
    folder = local_folder(model, revision)
    if whole := _complete_snapshot(model, revision):
        logger.info("Using the cached %s. Hugging Face could not be asked for a newer one: %s.", model, _cause(error))
        if whole != folder:
            logger.warning("An update of %s broke off, so this start uses its revision %s.", model, whole.name)
            _update_ref(whole, revision)
        return whole
    state = f"lacks {missing_weights(folder)[0]}" if folder else "is not in the cache"
    message = f"{model} {state} on {socket.gethostname()}, and cannot be downloaded: {_cause(error)}."
    raise CannotStart("download", message, "Check its name, the network, HF_TOKEN and HF_HUB_OFFLINE.") from error


def _repository(model: str) -> Path:
    import huggingface_hub as hub

    return Path(hub.constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")


def _complete_snapshot(model: str, revision: str | None) -> Path | None:
    """The cached snapshot of this revision, if it has all its weights.

    Other programs move `main` before they have its files. In that case this returns the newest complete snapshot that
    no ref points at.
    """
    if (folder := local_folder(model, revision)) and not missing_weights(folder):
        return folder
    refs = _repository(model) / "refs"
    if revision not in (None, "main") or not (refs / "main").exists():
        return None
    named = {ref.read_text() for ref in refs.rglob("*") if ref.is_file()}
    others = [config.parent for config in _repository(model).glob("snapshots/*/config.json")]
    whole = [other for other in others if other.name not in named and not missing_weights(other)]
    return max(whole, key=lambda other: other.stat().st_mtime, default=None)


def _update_ref(snapshot: Path, revision: str | None) -> None:
    """Points the cache's ref for this revision at the snapshot. TensorRT-LLM finds the tokenizer through that ref."""
    ref = snapshot.parent.parent / "refs" / (revision or "main")
    if ref.is_file() and ref.read_text() != snapshot.name:
        try:
            write_atomically(ref, snapshot.name.encode(), READABLE_BY_ALL)
        except OSError as error:
            logger.warning("%s could not be updated: %s.", ref, error.strerror)


def _loaded_files(names: list[str]) -> list[str]:
    """The files that TensorRT-LLM may load. It looks in no subfolder, and prefers safetensors to other weights."""
    top = [name for name in names if "/" not in name]
    has_safetensors = any(name.endswith(".safetensors") for name in top)
    return [name for name in top if not (has_safetensors and name.endswith(_OTHER_WEIGHTS))]


def _cached_bytes(blobs: Path, digest: str, size: int) -> int:
    """How many bytes of a file are in the cache already.

    The cache names a file by its hash, so an older revision's copy counts. So does a partial download.
    """
    here = 0
    for blob in blobs.glob(f"{glob.escape(digest)}*"):
        with contextlib.suppress(FileNotFoundError):  # a partial file is renamed when it is complete
            here = max(here, size if blob.name == digest else blob.stat().st_blocks * 512)
    return min(here, size)


@contextlib.contextmanager
def _progress_in_the_log(show: Callable[[], None]) -> Iterator[None]:
    """Calls `show` at intervals while the block runs, unless standard error is a terminal.

    huggingface_hub draws its progress bars only on a terminal, which Docker, systemd and mpirun do not give it.
    """

    def keep_showing() -> None:
        while not done.wait(_PROGRESS_EVERY):
            show()

    done = threading.Event()
    if not sys.stderr.isatty():
        threading.Thread(target=keep_showing, name="harmony-download", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _bar(part: int, total: int) -> str:
    return f"[{'#' * (20 * part // max(total, 1)):<20}] {_size(part)} of {_size(total)}"


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / (1 << 20):.1f} MiB"


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
