"""Combines a recipe with the user's own flags and options, which win, and fits it to the installed release."""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

import yaml

from ..base.checkpoint import local_folder, missing_weights
from .command_line import canonical
from .engine_settings import SPECULATION
from .recipes import DRAFT_KEYS, Recipe

logger = logging.getLogger(__name__)
_GRAPHS, _BATCH = "cuda_graph_config", "max_batch_size"
_ONLY_IN_SOME_RELEASES = ("allow_advanced_sampling", "eagle3_one_model")
_KV_CACHE_FLAGS = {"free_gpu_memory_fraction": "free_gpu_memory_fraction", "kv_cache_dtype": "dtype"}


def recipe_flags(recipe: Recipe, user_flags: Mapping[str, Any], user_options: Mapping[str, Any]) -> list[str]:
    """The recipe's flags as command-line words, without those that the user set as a flag or in the YAML.

    Releases disagree on whether a flag or the YAML wins, so no setting may be given twice.
    """
    words = []
    for flag, value in recipe.flags.items():
        if value is not False and canonical(flag) not in user_flags and canonical(flag) not in user_options:
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return words


def merged_options(
    recipe: Recipe, user_flags: Mapping[str, Any], user_options: Mapping[str, Any], *, on_one_machine: bool
) -> dict[str, Any]:
    options = {key: copy.deepcopy(value) for key, value in recipe.option_values.items() if key not in user_flags}
    for flag, key in _KV_CACHE_FLAGS.items():
        if flag in user_flags and isinstance(options.get("kv_cache_config"), dict):
            options["kv_cache_config"][key] = scalar(user_flags[flag])
    _fit_cuda_graphs(options, recipe, user_options.get(_BATCH, scalar(user_flags.get(_BATCH))), user_options)
    ours, theirs = options.get(SPECULATION), user_options.get(SPECULATION)
    if isinstance(ours, dict) and on_one_machine:
        _use_cached_draft(ours)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if not str(theirs.get("decoding_type", "Eagle")).startswith("Eagle"):
            ours.clear()  # another kind of speculation has other keys
        for key in DRAFT_KEYS if theirs.keys() & DRAFT_KEYS else ():
            ours.pop(key, None)
    options = _overlaid(options, user_options)
    if not options.get(SPECULATION):
        options.pop(SPECULATION, None)  # `null` turns the recipe's speculation off, but upstream refuses it
    return options


def scalar(flag_value: Any) -> Any:
    try:
        return yaml.safe_load(flag_value) if isinstance(flag_value, str) else flag_value
    except (yaml.YAMLError, ValueError):
        return flag_value  # upstream will judge the value


def _fit_cuda_graphs(options: dict[str, Any], recipe: Recipe, batch: Any, user_options: Mapping[str, Any]) -> None:
    """Adapts the recipe's CUDA graphs to the user's batch size, or drops their sizes if the user gives others.

    A batch that no graph covers runs far slower.
    """
    graphs, theirs = options.get(_GRAPHS), user_options.get(_GRAPHS)
    if not isinstance(graphs, dict):
        return
    if isinstance(theirs, dict) and theirs.keys() & {"batch_sizes", _BATCH}:  # upstream refuses the two together
        graphs.pop("batch_sizes", None)
        graphs.pop(_BATCH, None)
    elif batch and scalar(graphs.get(_BATCH, 0)) == scalar(recipe.option_values.get(_BATCH, recipe.flags.get(_BATCH))):
        graphs[_BATCH] = batch


def fitted(options: Mapping[str, Any], recipe: Recipe, known_options: Collection[str]) -> dict[str, Any]:
    """The options, with the recipe's speculation keys renamed or dropped to suit this release.

    Keys that only the user gave are left as they are.
    """
    options, ours = copy.deepcopy(dict(options)), recipe.option_values.get(SPECULATION)
    if not (known_options and isinstance(ours, dict) and isinstance(section := options.get(SPECULATION), dict)):
        return options
    unknown = {key for key in section.keys() & ours.keys() if f"{SPECULATION}.{key}" not in known_options}
    for key in unknown.intersection(_ONLY_IN_SOME_RELEASES):
        if section[key] == ours[key]:
            logger.info("The recipe's %s is left out, because this release has no such option.", key)
            del section[key]
    for key in unknown.intersection(DRAFT_KEYS):
        accepted = next((name for name in DRAFT_KEYS if f"{SPECULATION}.{name}" in known_options), key)
        section[accepted] = section.pop(key)
    return options


def _use_cached_draft(speculation: dict[str, Any]) -> None:
    """Replaces the draft model's name with its cached folder, if that is complete.

    Older releases take only a folder. An incomplete draft keeps its name, so that newer releases download the rest.
    """
    for key in speculation.keys() & DRAFT_KEYS:
        if (folder := local_folder(speculation[key])) and not missing_weights(folder):
            speculation[key] = str(folder)


def _overlaid(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _overlaid(base[key], value) if both_nest else value
    return merged
