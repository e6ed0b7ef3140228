"""Combines a recipe with the user's own flags and options, which win, and fits it to the installed release."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from ..base import installed
from ..base.checkpoint import local_folder, missing_weights
from .command_line import canonical
from .findings import Finding
from .recipes import DRAFT_KEYS, Recipe

_SPECULATION = "speculative_config"
_GRAPHS, _BATCH = "cuda_graph_config", "max_batch_size"
_ONLY_IN_SOME_RELEASES = ("allow_advanced_sampling", "eagle3_one_model")
_KV_CACHE_FLAGS = {"free_gpu_memory_fraction": "free_gpu_memory_fraction", "kv_cache_dtype": "dtype"}


def recipe_flags(recipe: Recipe, user_flags: Mapping[str, Any], user_options: Mapping[str, Any]) -> list[str]:
    """Releases disagree on whether a flag or the YAML wins, so nothing that the user set is given twice."""
    words = []
    for flag, value in recipe.flags.items():
        if value is not False and canonical(flag) not in user_flags and canonical(flag) not in user_options:
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return words


def merged_options(
    recipe: Recipe, user_flags: Mapping[str, Any], user_options: Mapping[str, Any], *, on_one_machine: bool
) -> tuple[dict[str, Any], list[Finding]]:
    options = {key: copy.deepcopy(value) for key, value in recipe.option_values.items() if key not in user_flags}
    for flag, key in _KV_CACHE_FLAGS.items():
        if flag in user_flags and isinstance(options.get("kv_cache_config"), dict):
            options["kv_cache_config"][key] = scalar(user_flags[flag])
    _fit_cuda_graphs(options, recipe, user_options.get(_BATCH, scalar(user_flags.get(_BATCH))), user_options)
    ours, theirs = options.get(_SPECULATION), user_options.get(_SPECULATION)
    findings = list(_fit(ours, on_one_machine)) if isinstance(ours, dict) else []
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if not str(theirs.get("decoding_type", "Eagle")).startswith("Eagle"):
            ours.clear()  # another kind of speculation has other keys
        for key in DRAFT_KEYS if theirs.keys() & DRAFT_KEYS else ():
            ours.pop(key, None)
    options = _overlaid(options, user_options)
    if not options.get(_SPECULATION):
        options.pop(_SPECULATION, None)  # `null` turns the recipe's off, and upstream refuses that value
    return options, findings


def scalar(flag_value: Any) -> Any:
    try:
        return yaml.safe_load(flag_value) if isinstance(flag_value, str) else flag_value
    except (yaml.YAMLError, ValueError):
        return flag_value  # upstream judges it


def _fit_cuda_graphs(options: dict[str, Any], recipe: Recipe, batch: Any, user_options: Mapping[str, Any]) -> None:
    """A batch that no graph covers runs far slower, so graphs that covered the recipe's batch cover the user's."""
    graphs, theirs = options.get(_GRAPHS), user_options.get(_GRAPHS)
    if not isinstance(graphs, dict):
        return
    if isinstance(theirs, dict) and theirs.keys() & {"batch_sizes", _BATCH}:  # upstream refuses the two together
        graphs.pop("batch_sizes", None)
        graphs.pop(_BATCH, None)
    elif batch and scalar(graphs.get(_BATCH, 0)) == scalar(recipe.option_values.get(_BATCH, recipe.flags.get(_BATCH))):
        graphs[_BATCH] = batch


def _fit(speculation: dict[str, Any], on_one_machine: bool) -> Iterator[Finding]:
    known = installed.option_names()
    for key in _ONLY_IN_SOME_RELEASES:
        if known and key not in known and speculation.pop(key, None) is not None:
            yield Finding("recipe", "ok", f"{key} is left out, because this release has no such option.")
    for key in speculation.keys() & DRAFT_KEYS:
        accepted = next((name for name in (key, *DRAFT_KEYS) if name in (known or ())), key)
        draft = speculation.pop(key)
        # Older releases take only a folder. Given its name, newer ones complete it, on every machine.
        folder = local_folder(draft) if on_one_machine else None
        speculation[accepted] = str(folder) if folder and not missing_weights(folder) else draft


def _overlaid(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _overlaid(base[key], value) if both_nest else value
    return merged
