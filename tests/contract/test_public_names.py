"""Every name that has been released. Add to these lists, and never take from them."""

import re

import pytest

import trtllm_harmony_fix
from support import hosts
from support.harmony import RECOVERABLE_CALL, TOOLS
from trtllm_harmony_fix.cli.main import main
from trtllm_harmony_fix.harmony.faults import Fault
from trtllm_harmony_fix.launch.settings import OPTIONS, Settings

COMMANDS = "demo decode replay doctor recipe report check compare kernel-check connect status tune"
FLAGS = """unfixed skip engine resumes reasoning-effort capture recipe dry-run hold-arguments keep-loops per-request
    api-key allow-origin stall-seconds api-key-file require-keys"""
SERVER_HOOKS = """chat responses other-models prometheus stream-adapter output-adapter self-test
    worker-entry messages remember-reasoning read-ahead"""
OTHER_HOOKS = "kernel-repair sampler-audit download per-request release-weights port"
OTHER_HOOKS += " finish-prefill draft-budget front-ends step-budget finish-shutdown request-errors postprocess-errors"
FAULTS = """missing_start missing_end missing_message_token irregular_header unusable_channel wrong_channel
    wrong_terminator stray_tokens empty_message foreign_role invalid_utf8 empty_arguments trailing_brackets
    call_after_stop text_after_stop extra_call budget_not_enforced budget_reached call_required missing_recipient
    ambiguous_recipient unknown_tool call_not_allowed missing_arguments invalid_arguments arguments_break_schema
    no_answer token_loop reasoning_loop invalid_answer resume_too_long schema_check_failed engine_error internal_error
    call_left_as_text quoted_token request_refused server_stopping"""
STATUS = {
    "": "version hooks kernel workers silent_ranks self_test guard captures counters context drafts reads_ahead engine"
    " plan requests_waiting keys",
    "guard": "mode speculation unfixed_routes rejects_tools",
    "self_test": "result detail faults",
    "counters": "turns faults engine_requests resumes discarded_tokens guard_rejections",
}
OUTCOMES = "clean recovered resumed truncated unrecoverable disconnected cancelled"
METRICS = """turns_total faults_total engine_requests_total resumes_total discarded_tokens_total hook_applied
    guard_rejections_total accepted_tokens_per_step accepted_tokens_total speculation_steps_total
    sampler_mismatches_total requests_running prompt_tokens_total cached_tokens_total generated_tokens_total
    time_to_first_token_seconds time_per_output_token_seconds reasoning_restored_total read_ahead_tokens_total
    accepted_drafts_total requests_waiting key_turns_total key_tokens_total"""


def names(text):
    return set(text.split())


def test_commands_flags_hooks_and_faults():
    assert trtllm_harmony_fix.__all__ == ["apply", "undo"] and names(COMMANDS) <= set(main.commands)
    variables = {f"--harmony-{flag}": f"TRTLLM_HARMONY_{flag.upper().replace('-', '_')}" for flag in names(FLAGS)}
    assert variables.items() <= {option.flag: option.variable for option in OPTIONS}.items()
    hooks = names(SERVER_HOOKS) | names(OTHER_HOOKS)
    assert Settings.load({"TRTLLM_HARMONY_SKIP": ",".join(hooks)}).skip == hooks
    assert names(FAULTS) <= {fault.code for fault in Fault}


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_status_keys_and_metrics(host):
    with hosts.serve(host, yaml="return_perf_metrics: true\nperf_metrics_max_requests: 8\n") as server:
        server.chat(server.script(first=RECOVERABLE_CALL), tools=TOOLS)
        status = hosts.status(server)
        for key, wanted in STATUS.items():
            assert names(wanted) <= set(status[key] if key else status)
        assert names(OUTCOMES) <= set(status["counters"]["turns"])
        assert names(SERVER_HOOKS) <= {hook["name"] for hook in status["hooks"] if hook["state"] == "applied"}
        assert set(status["hooks"][0]) >= names("name target reason link removal state detail")
        for path in ["/harmony/metrics", *["/prometheus/metrics"] * (host == "real")]:
            text = server.http.get(path).text
            assert names(METRICS) <= set(re.findall(r"# TYPE trtllm_harmony_(\w+)", text))
        assert host != "real" or re.search(r"request_success_total\{.*\} 1", text)
