"""Every hook and switch, described once. The plan, the status and the docs come from here."""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from .releases import Change, Release
from .speculation import Speculation

_UPSTREAM = "https://github.com/NVIDIA/TensorRT-LLM"
_LOST_CALLS = f"{_UPSTREAM}/issues/16377"


@dataclass(frozen=True)
class Conditions:
    """The facts that decide which hooks a start needs.

    The first three are known from the start. The others are filled in once the LLM's arguments are known.
    """

    has_command: bool = False  # trtllm-serve runs, and not a program that builds the server itself
    has_front_ends: bool = False  # this release has the flag --num_serve_frontends
    names_a_download: bool = False
    release: Release = Release(None)  # noqa: RUF009 (it is frozen)
    is_gpt_oss: bool = False
    repairs_engine: bool = False  # the model is gpt-oss, and --harmony-engine is not `stock`
    speculation: Speculation | None = None
    edits_kernel: bool = False
    uses_chunked_prefill: bool = False
    reuses_blocks: bool = False
    is_pipeline: bool = False
    has_postprocess_workers: bool = False
    shares_memory: bool = False
    per_request: bool = False
    has_several_keys: bool = False
    upstream_stores_responses: bool = False


class IfUnfit(enum.Enum):
    STOP = "The start stops."
    STOP_WITH_SEVERAL_KEYS = "A start with several keys stops."
    NO_SPECULATION = "No speculation."
    WARN = "A warning."


class Fit(NamedTuple):
    state: Literal["applied", "skipped", "unfit", "failed"]
    detail: str = ""


@dataclass(frozen=True)
class Feature:
    kind: ClassVar[str]
    name: str
    target: str
    reason: str
    link: str
    removal: str
    needs: tuple[str, ...] = ()  # keys of the table in trtllm/names.py
    is_needed: Callable[[Conditions], object] = lambda start: True
    if_unfit: IfUnfit = IfUnfit.WARN
    remedy: str = ""  # what the user can do if the start stops because this feature does not fit
    can_be_skipped: bool = True
    is_early: bool = False  # the hook is applied before the plan is made, so the plan knows whether it fits


class Switch(Feature):
    """A part of this package that --harmony-skip can turn off. Unlike a hook, it patches nothing."""

    kind = "switch"


class ServerHook(Feature):
    """A patch in the server's process. The module of the same name in `hooks/in_server/` installs it."""

    kind = "server"


class WorkerHook(Feature):
    """A patch in the engine's workers. The module of the same name in `hooks/in_worker/` installs it."""

    kind = "worker"


_FOR_TOKENS = ("generate_async", "to_sampling_params")
SWITCHES = (
    Switch(
        name="chat",
        target="POST /v1/chat/completions",
        reason="A damaged header, or the last step of a stream, loses a call with HTTP 200.",
        link=_LOST_CALLS,
        removal="Upstream reads every token, and recovers or reports a damaged call.",
        needs=_FOR_TOKENS,
    ),
    Switch(
        name="responses",
        target="/v1/responses, and its store",
        reason="It streams one token of each step and no call, and reads a call on `analysis` as reasoning.",
        link=_LOST_CALLS,
        removal="Upstream streams every token and call there, and recovers or reports a damaged one.",
        needs=_FOR_TOKENS,
    ),
    Switch(
        name="messages",
        target="POST /v1/messages and /v1/messages/count_tokens",
        reason="No release serves Anthropic's API for gpt-oss, so Claude Code cannot use it.",
        link=f"{_UPSTREAM}/pull/18289",
        removal="Upstream serves it for gpt-oss, and loses no call there.",
        needs=_FOR_TOKENS,
    ),
    Switch(
        name="remember-reasoning",
        target="the reasoning before each call, in memory",
        reason="Many clients do not send reasoning back, and gpt-oss then loses its plan in a long tool loop.",
        link="https://github.com/aldehir/gpt-oss-tool-calling-notebook",
        removal="Clients send reasoning back, or upstream remembers it.",
    ),
    Switch(
        name="read-ahead",
        target="the next prompt, while no request is running",
        reason="A final answer drops earlier reasoning, so the next message waits while its prompt is read again.",
        link="https://github.com/openai/harmony",
        removal="Upstream reads a conversation's next prompt ahead.",
    ),
    Switch(
        name="other-models",
        target="other models' replies on chat and Responses",
        reason="Other models' calls can come back as text, with no sign in the log.",
        link=f"{_UPSTREAM}/issues/17917",
        removal="Upstream reports every such reply, streamed or not.",
    ),
    Switch(
        name="prometheus",
        target="GET /prometheus/metrics",
        reason="One scrape of /prometheus/metrics should show lost and repaired calls too.",
        link=_LOST_CALLS,
        removal="Nothing else of this package is needed.",
    ),
    Switch(
        name="self-test",
        target="one request at start-up",
        reason="/health and /v1/completions bypass Harmony, so neither can see a damaged call.",
        link=_LOST_CALLS,
        removal="Upstream's own start-up check makes a tool call.",
    ),
)

SERVER_HOOKS = (
    ServerHook(
        name="command",
        target="commands.serve.main",
        reason="Under TRTLLM_HARMONY=1, trtllm-serve gets the launcher's checks and recipes.",
        link=_LOST_CALLS,
        removal="No other hook is needed.",
        needs=("run_command",),
        can_be_skipped=False,
        is_needed=lambda start: False,  # no plan lists this hook: it is how trtllm-serve starts this package
        is_early=True,
    ),
    ServerHook(
        name="rehearsal",
        target="BaseLLM.args, in a child process of doctor",
        reason="TensorRT-LLM cannot check its flags and options without going on to load the model.",
        link=f"{_UPSTREAM}/issues/18901",
        removal="trtllm-serve can check them and exit.",
        needs=("build_llm", "load_model"),
        can_be_skipped=False,
        is_needed=lambda start: False,  # no plan lists this hook: it is only for checking a start's options
        is_early=True,
    ),
    ServerHook(
        name="option-errors",
        target="commands.serve.serve",
        reason="A refused option ends in a traceback that gives neither its line nor its right place.",
        link=f"{_UPSTREAM}/issues/18901",
        removal="Upstream's error gives both.",
        needs=("serve_command", "build_llm"),
        can_be_skipped=False,
        is_needed=lambda start: start.has_command,
        is_early=True,
    ),
    ServerHook(
        name="front-ends",
        target="the default of --num_serve_frontends",
        reason="Later releases start 8 server processes, which share no stored responses, reasoning or counters.",
        link=f"{_UPSTREAM}/pull/19379",
        removal="They share that state.",
        needs=("serve_command",),
        is_needed=lambda start: start.has_front_ends,
        is_early=True,
    ),
    ServerHook(
        name="llm",
        target="BaseLLM.__init__",
        reason="Just before the weights load is the last cheap moment to judge the kernel, or to stop.",
        link=f"{_UPSTREAM}/pull/15739",
        removal="No worker hook is needed.",
        needs=("build_llm",),
        can_be_skipped=False,
        is_early=True,
    ),
    ServerHook(
        name="server",
        target="OpenAIServer.__init__",
        reason="It installs the middleware, which holds our routes and the guard.",
        link=_LOST_CALLS,
        removal="No route's switch is needed.",
        needs=("server_class",),
        can_be_skipped=False,
        if_unfit=IfUnfit.STOP,
        is_early=True,
    ),
    ServerHook(
        name="stream-adapter",
        target="HarmonyStreamState.process_token_batch",
        reason="For code that calls the adapter itself: one bad token drops the whole batch.",
        link=f"{_UPSTREAM}/issues/10612",
        removal="Upstream's stream parser recovers from a damaged header.",
        needs=("build_stream_state", "process_token_batch"),
        is_early=True,
    ),
    ServerHook(
        name="output-adapter",
        target="HarmonyAdapter.harmony_output_to_openai",
        reason="For code that calls the adapter itself: a damaged call is dropped, or returned as raw markup.",
        link=_LOST_CALLS,
        removal="Upstream's parser recovers from a damaged header.",
        needs=("harmony_output_to_openai",),
        is_early=True,
    ),
    ServerHook(
        name="download",
        target="llm_utils.download_hf_model",
        reason="Upstream downloads all three copies of the weights of gpt-oss, and loads one.",
        link="https://huggingface.co/openai/gpt-oss-120b/tree/main",
        removal="Upstream leaves out the folders `original` and `metal`.",
        needs=("download_hf_model",),
        is_needed=lambda start: start.is_gpt_oss and start.names_a_download,
    ),
    ServerHook(
        name="port",
        target="the listening socket of commands.serve",
        reason="Without SO_REUSEADDR, a restart cannot bind its port for a minute.",
        link="https://man7.org/linux/man-pages/man7/socket.7.html",
        removal="Upstream sets that option.",
        needs=("command_sockets",),
        is_needed=lambda start: start.has_command,
        is_early=True,
    ),
    ServerHook(
        name="worker-entry",
        target="executor.proxy.worker_main, RpcWorker.main_task",
        reason="The engine runs in other processes, which a patch in the server never reaches.",
        link=_LOST_CALLS,
        removal="No worker hook is needed.",
        needs=("worker_main", "setup_engine", "build_llm"),
        is_early=True,
    ),
    ServerHook(
        name="worker-setup",
        target="BaseWorker.setup_engine",
        reason="Under Ray, or in the server's own process, a worker does not start in `worker_main`.",
        link=_LOST_CALLS,
        removal="No worker hook is needed.",
        needs=("setup_engine",),
        can_be_skipped=False,
        is_early=True,
    ),
    ServerHook(
        name="cache-salt",
        target="LLM.generate_async, get_cache_salt_id",
        reason="A request's cache salt keeps its prompts from other keys, and tells every rank to accept no draft. "
        "Applied only with several keys or --harmony-per-request.",
        link=_LOST_CALLS,
        removal="Upstream has keys, and the hook per-request is not needed.",
        needs=("generate_with_salt",),
        can_be_skipped=False,
        is_needed=lambda start: start.per_request or (start.has_several_keys and start.reuses_blocks),
        if_unfit=IfUnfit.STOP_WITH_SEVERAL_KEYS,
        remedy="Set kv_cache_config.enable_block_reuse to false",
    ),
    ServerHook(
        name="response-store",
        target="ConversationHistoryStore",
        reason="Any client can read or replace another's stored response. Applied only if upstream answers Responses.",
        link=f"{_UPSTREAM}/blob/main/tensorrt_llm/serve/responses_utils.py",
        removal="Upstream has keys, and overwrites no response.",
        needs=("response_store", "load_response"),
        can_be_skipped=False,
        is_needed=lambda start: start.upstream_stores_responses,
        if_unfit=IfUnfit.STOP_WITH_SEVERAL_KEYS,
        remedy="Set TRTLLM_RESPONSES_API_DISABLE_STORE=1",
    ),
)

WORKER_HOOKS = (
    WorkerHook(
        name="kernel-repair",
        target="the text of mha.cu in TensorRT-LLM's library, in memory",
        reason="The multi-token attention kernel leaves out attention sinks and shifts its window.",
        link=f"{_UPSTREAM}/pull/15739",
        removal="The release is 1.3.0rc21 or later.",
        is_needed=lambda start: start.edits_kernel,
        if_unfit=IfUnfit.NO_SPECULATION,
    ),
    WorkerHook(
        name="finish-prefill",
        target="PyExecutor._try_cancel_request",
        reason="A request cancelled in mid-prompt leaves blocks in the cache that were never computed.",
        link=f"{_UPSTREAM}/pull/12673",
        removal="Every supported release has that fix, of April 2026.",
        needs=("try_cancel",),
        is_needed=lambda start: start.repairs_engine and start.reuses_blocks and start.uses_chunked_prefill,
    ),
    WorkerHook(
        name="draft-budget",
        target="PyExecutor._schedule",
        reason="With speculation, a prompt beside a running request can exceed max_num_tokens and end the engine.",
        link=f"{_UPSTREAM}/pull/16101",
        removal="Every supported release has that fix, of July 2026.",
        needs=("schedule",),
        is_needed=lambda start: (
            start.repairs_engine
            and start.speculation
            and start.speculation.is_one_model
            and not start.release.has(Change.BUDGETS_DRAFTS)
        ),
        if_unfit=IfUnfit.NO_SPECULATION,
    ),
    WorkerHook(
        name="step-budget",
        target="PyExecutor._schedule",
        reason="If less of the cache is reused than the scheduler expected, a step can exceed max_num_tokens.",
        link=f"{_UPSTREAM}/issues/13318",
        removal="Every supported release fits a step to the real reuse, with or without chunked prefill.",
        needs=("schedule",),
        # A pipeline's later ranks size their chunks without `_schedule`, and would disagree with the first.
        is_needed=lambda start: start.repairs_engine and start.reuses_blocks and not start.is_pipeline,
    ),
    WorkerHook(
        name="finish-shutdown",
        target="PyExecutor._fetch_and_enqueue_requests",
        reason="After a shutdown with a request active, the engine's loop waits on its empty queue for ever.",
        link=f"{_UPSTREAM}/blob/main/tensorrt_llm/_torch/pyexecutor/py_executor.py",
        removal="Upstream's loop never waits after a shutdown.",
        needs=("fetch_requests",),
        is_needed=lambda start: start.repairs_engine,
    ),
    WorkerHook(
        name="request-errors",
        target="GenerationExecutorWorker._enqueue_request and _engine_response_callback, RpcWorker.submit",
        reason="An error while a request is submitted, or one for each of its choices, stops every request.",
        link=f"{_UPSTREAM}/blob/main/tensorrt_llm/executor/base_worker.py",
        removal="Upstream fails such a request alone.",
        needs=("enqueue_request", "filter_response", "request_error"),
        is_needed=lambda start: start.repairs_engine,
    ),
    WorkerHook(
        name="postprocess-errors",
        target="PostprocWorker._mainloop",
        reason="One request's error ends a postprocess worker, and later requests get no answer.",
        link=f"{_UPSTREAM}/blob/main/tensorrt_llm/executor/postproc_worker.py",
        removal="Upstream fails such a request alone.",
        needs=("postprocess_loop", "error_response"),
        is_needed=lambda start: start.repairs_engine and start.has_postprocess_workers,
    ),
    WorkerHook(
        name="release-weights",
        target="ModelLoader.load",
        reason="On a Spark the weights' files stay in the page cache, and the KV cache gets only what is left.",
        link=f"{_UPSTREAM}/pull/15215",
        removal="Upstream counts the page cache as free, or releases it.",
        needs=("load_weights",),
        is_needed=lambda start: start.repairs_engine and start.shares_memory,
    ),
    WorkerHook(
        name="sampler-audit",
        target="Eagle3OneModelSampler.update_requests, or SpecSampler's",
        reason="Shows whether accepted tokens reach the request, and how many are accepted per step.",
        link=_LOST_CALLS,
        removal="The cause of that issue is confirmed to lie elsewhere.",
        needs=("sampler_class",),
        is_needed=lambda start: start.repairs_engine and start.speculation,
    ),
    WorkerHook(
        name="per-request",
        target="SpecWorkerBase._apply_force_accepted_tokens, SpecMetadata.populate_sampling_params_for_one_model",
        reason="One-model speculation cannot be turned off for one request. Applied only with --harmony-per-request.",
        link=_LOST_CALLS,
        removal="Upstream lets a request turn one-model speculation off.",
        needs=("prepare_sampling", "force_acceptance"),
        is_needed=lambda start: start.per_request,
    ),
)
HOOKS: dict[str, Feature] = {hook.name: hook for hook in (*SERVER_HOOKS, *WORKER_HOOKS)}
FEATURES: dict[str, Feature] = {switch.name: switch for switch in SWITCHES} | HOOKS


def fits_of(conditions: Conditions, skipped: Collection[str], incompatibilities: Mapping[str, str]) -> dict[str, Fit]:
    """The state of each hook and switch that a start needs: applied, skipped or unfit.

    `incompatibilities` gives the reason for each one that does not fit the installed release.
    """
    fits = {name: Fit("unfit", problem) for name, problem in incompatibilities.items()}
    fits |= dict.fromkeys(skipped, Fit("skipped", "--harmony-skip"))
    return {name: fits.get(name, Fit("applied")) for name, feature in FEATURES.items() if feature.is_needed(conditions)}
