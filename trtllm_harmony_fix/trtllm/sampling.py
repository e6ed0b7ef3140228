"""Which sampling fields have an effect, judged by the names that upstream's samplers use in their source.

The API takes every field in every release, and the samplers learnt them one by one.
"""

import ast
import copy
from collections.abc import Iterable
from typing import Any

from ..base import installed
from ..base.speculation import Speculation, setting
from ..serving.facts import SamplingFacts
from .names import ONE_MODEL_SAMPLER, PLAIN_SAMPLER

_ALLOW_SAMPLING = "allow_advanced_sampling"
_BASIC = {"temperature", "top_p", "top_k"}
_PENALTIES = {"presence_penalty", "frequency_penalty", "repetition_penalty"}


def sampling_facts(engine_settings: Any, *, bias_is_sized_rightly: bool = False) -> SamplingFacts:
    if (speculation := Speculation.of(engine_settings)) and speculation.is_one_model:
        return _under_one_model(setting(engine_settings, "speculative_config"))
    is_in_cpp = (setting(engine_settings, "backend") or "pytorch") not in ("pytorch", "_autodeploy")
    if is_in_cpp or str(setting(engine_settings, "sampler_type")).endswith("TRTLLMSampler"):
        applied = _BASIC | _PENALTIES | {"min_p", "seed", "min_tokens"}
        return SamplingFacts(frozenset(applied), takes_logit_bias=bias_is_sized_rightly)
    nodes = _nodes(PLAIN_SAMPLER)
    names = _names(nodes)
    functions = [_names(ast.walk(node)) for node in nodes if isinstance(node, ast.FunctionDef)]
    applied = _BASIC | (names & {"min_p"}) | (_PENALTIES if names & _PENALTIES else set())
    if names & {"request_random_seed", "random_seed"}:
        applied.add("seed")
    if any({"py_min_length", "py_orig_prompt_len"} <= used for used in functions):  # or it counts the prompt too
        applied.add("min_tokens")
    # While it asserts that the last request of a batch has a bias, any other request ends the engine's loop.
    asserts = any("req_bias" in _names(ast.walk(node)) for node in nodes if isinstance(node, ast.Assert))
    return SamplingFacts(frozenset(applied), takes_logit_bias=bias_is_sized_rightly and bool(nodes) and not asserts)


def told_to_sample(engine_settings: Any) -> Any:
    """Its `speculative_config`, with sampling allowed if this release needs that, samples soundly, and was not told."""
    config, speculation = setting(engine_settings, "speculative_config"), Speculation.of(engine_settings)
    given = config if isinstance(config, dict) else getattr(config, "model_fields_set", ())
    if not (speculation and speculation.is_one_model) or _ALLOW_SAMPLING in given:
        return config
    if _ALLOW_SAMPLING not in _names(nodes := _nodes(ONE_MODEL_SAMPLER)) or not _keeps_its_seed_on_the_device(nodes):
        return config
    if isinstance(config, dict):
        return config | {_ALLOW_SAMPLING: True}
    if hasattr(config, _ALLOW_SAMPLING):
        setattr(config := copy.copy(config), _ALLOW_SAMPLING, True)
    return config


def _under_one_model(config: Any) -> SamplingFacts:
    names, applied = _names(_nodes(ONE_MODEL_SAMPLER)), set()
    if "temperatures" in names and (
        _ALLOW_SAMPLING not in names or "request_seeds" in names or setting(config, _ALLOW_SAMPLING)
    ):
        applied |= _BASIC | ({"seed"} if "request_seeds" in names else set())
    if setting(config, "enable_penalty"):
        applied |= _PENALTIES
    # About when the plain sampler learnt these, this one began to refuse them where it had ignored them.
    refuses = "validate_request" in names or "min_p" in _names(_nodes(PLAIN_SAMPLER))
    refused = ({"min_p", "min_tokens"} | _PENALTIES) - applied if refuses else set()
    return SamplingFacts(frozenset(applied), frozenset(refused))


def _keeps_its_seed_on_the_device(nodes: Iterable[ast.AST]) -> bool:
    """A CUDA graph freezes a seed that is a Python number, and then every step draws the same random numbers."""
    values = [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign) and any(getattr(target, "attr", None) == "seed" for target in node.targets)
    ]
    is_ever_a_number = any(isinstance(value, ast.Constant) and value.value is not None for value in values)
    return any(isinstance(value, ast.Call) for value in values) and not is_ever_a_number


def _nodes(modules: Iterable[str]) -> list[ast.AST]:
    return [node for module in modules for tree in installed.trees_under(module) for node in ast.walk(tree)]


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    names = (getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes)
    return set(filter(None, names))
