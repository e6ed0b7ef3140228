"""The one function that decides a start."""

import copy

import pytest

from support.plans import EAGLE, plan_for
from trtllm_harmony_fix.kernel.gpu import Gpu
from trtllm_harmony_fix.launch.engine_settings import make_change

BASIC = {"temperature", "top_p", "top_k"}
PENALTIES = {"presence_penalty", "frequency_penalty", "repetition_penalty"}
ALL = BASIC | PENALTIES | {"min_p", "seed", "min_tokens"}


def after(engine_settings, **circumstances):
    plan, changed = plan_for(engine_settings, **circumstances), copy.copy(engine_settings)
    for change in plan.option_changes:
        make_change(changed, change)
    return changed


@pytest.mark.parametrize(
    ("version", "plain", "with_drafts"),
    [
        (None, BASIC, set()),
        ("nightly", BASIC, set()),
        ("1.2.1", BASIC, set()),
        ("1.3.0rc3", BASIC, set()),
        ("1.3.0rc12", BASIC, set()),
        ("1.3.0rc13", BASIC, BASIC),
        ("1.3.0rc24", BASIC | PENALTIES | {"min_p"}, BASIC),
        ("1.3.0rc29", ALL, BASIC | {"seed"}),
        ("1.4.0rc4", ALL, BASIC | {"seed"}),
        ("2.0.0", ALL, BASIC | {"seed"}),
    ],
)
def test_what_each_release_samples(version, plain, with_drafts):
    assert (plan_for({}, version).sampling.applied, plan_for(EAGLE, version).sampling.applied) == (plain, with_drafts)
    assert plan_for({}, version).sampling.takes_logit_bias == (plain == ALL)
    assert not plan_for(EAGLE, version).sampling.takes_logit_bias


@pytest.mark.parametrize(("version", "is_told"), [("1.3.0rc3", False), ("1.3.0rc13", True), ("1.3.0rc29", False)])
def test_only_a_release_that_needs_it_and_is_sound_is_told_to_sample(version, is_told):
    assert ("allow_advanced_sampling" in after(EAGLE, version=version)["speculative_config"]) == is_told
    assert "allow_advanced_sampling" not in EAGLE["speculative_config"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, {"free_gpu_memory_fraction": 0.7, "host_cache_size": 0}),
        ({"free_gpu_memory_fraction": 0.9}, {"free_gpu_memory_fraction": 0.7, "host_cache_size": 0}),
        ({"free_gpu_memory_fraction": "0.8"}, {"free_gpu_memory_fraction": 0.7, "host_cache_size": 0}),
        (
            {"free_gpu_memory_fraction": 0.5, "host_cache_size": 9},
            {"free_gpu_memory_fraction": 0.5, "host_cache_size": 9},
        ),
        (
            {"free_gpu_memory_fraction": 90},
            {"free_gpu_memory_fraction": 90, "host_cache_size": 0},
        ),  # upstream refuses it
        ({"free_gpu_memory_fraction": "most"}, {"free_gpu_memory_fraction": "most", "host_cache_size": 0}),
    ],
)
def test_a_spark_keeps_memory_for_its_host(given, expected):
    assert after({"kv_cache_config": given} if given else {})["kv_cache_config"] == expected


@pytest.mark.parametrize("other", [{"gpu": Gpu("H100", 90)}, {"settings": {"engine": "stock"}}, {"kernel": None}])
def test_another_gpu_or_model_and_a_stock_engine_neither_free_nor_lower(other):
    plan = plan_for({}, **other)
    assert plan.option_changes == () and "release-weights" not in plan.hooks


@pytest.mark.parametrize(
    ("circumstances", "speculates"),
    [
        ({}, True),
        ({"incompatibilities": {"draft-budget": "gone"}}, False),
        ({"incompatibilities": {"draft-budget": "gone"}, "version": "1.3.0rc29", "defect": "fixed"}, True),
        ({"incompatibilities": {"draft-budget": "gone"}, "settings": {"engine": "stock"}}, True),
        ({"incompatibilities": {"sampler-audit": "gone", "finish-shutdown": "gone"}}, True),
        ({"settings": {"skip": {"draft-budget"}}}, True),
        ({"settings": {"skip": {"worker-entry"}}}, False),
        ({"settings": {"skip": {"worker-entry"}}, "defect": "fixed"}, False),
        ({"incompatibilities": {"worker-entry": "gone"}}, False),
        ({"repair_obstacle": "memory cannot be written"}, False),
    ],
)
def test_what_follows_from_a_hook_that_is_not_in_place(circumstances, speculates):
    plan = plan_for(EAGLE, **circumstances)
    assert (plan.speculation is not None) == ("speculative_config" in after(EAGLE, **circumstances)) == speculates
    assert speculates or not (plan.edits_kernel or plan.is_on("kernel-repair"))


def test_the_hook_that_cost_the_speculation_stays_in_the_plan():
    plan = plan_for(EAGLE, incompatibilities={"draft-budget": "gone"}).to_json()
    assert plan["hooks"]["draft-budget"] == {"kind": "worker", "state": "unfit", "detail": "gone"}
    assert plan["speculation"] is None and "draft-budget" in plan["kernel"]["reason"]


def check(controls_agree, agrees):
    return {"checked": True, "device": "GB10", "controls_agree": controls_agree, "edited": {"agrees": agrees}}


@pytest.mark.parametrize(
    ("result", "edits", "is_verified"),
    [
        (check(True, True), True, True),
        (check(True, False), False, None),
        (check(False, False), True, False),
        ({"checked": False, "reason": "no GPU"}, True, False),
    ],
)
def test_only_a_check_that_can_be_trusted_turns_the_edit_off(result, edits, is_verified):
    plan = plan_for(EAGLE, kernel_check=result)
    assert plan.edits_kernel == (plan.speculation is not None) == edits
    assert (plan.kernel_status()["check"], plan.kernel_status().get("verified_on_gpu")) == (result, is_verified)


@pytest.mark.parametrize(("version", "stops"), [("1.3.0rc13", True), (None, True), ("1.3.0rc29", False)])
def test_several_keys_need_a_cache_that_honours_salts(version, stops):
    plan = plan_for({"kv_cache_config": {"use_kv_cache_manager_v2": True}}, version, settings={"api_key": ("a", "b")})
    assert any(finding.level == "error" for finding in plan.findings) == stops


def test_only_patches_that_the_start_uses_are_counted():
    plan = plan_for({})
    patches = [name for name, hook in plan.to_json()["hooks"].items() if hook["kind"] != "switch"]
    assert f"All {len(patches)} patches" in plan.findings[0].message and not {"chat", "front-ends"} & set(patches)
