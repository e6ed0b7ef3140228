"""Hook `self-test`: one short greedy tool request through the real engine, at start-up. It only warns."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from typing import Any

from ...api.options import chat_rules
from ...api.rome import ROME_REQUEST
from ...turn.result import Outcome, TurnError
from ...turn.runner import Turn
from ..patcher import Patcher, find
from .engine import EngineCall, engine_of
from .lifespan import OnStartup
from .on_server import on_server
from .state import STATE
from .vocabulary import ADAPTER_MODULE, upstream_vocabulary

logger = logging.getLogger(__name__)
TIME_LIMIT = 60.0
MAX_TOKENS = 256


def install(patcher: Patcher) -> None:
    on_server(patcher, _attach)


def _attach(server: Any) -> None:
    if not getattr(server, "use_harmony", False):
        STATE.self_test = {"result": "skipped", "detail": "the model is not served as gpt-oss"}
    elif _is_disaggregated(server):
        STATE.self_test = {"result": "skipped", "detail": "this server has a disaggregated role"}
    else:
        server.app.add_middleware(OnStartup, action=functools.partial(_run_and_log, server))


def _is_disaggregated(server: Any) -> bool:
    transceiver = getattr(getattr(engine_of(server), "args", None), "cache_transceiver_config", None)
    return any(sign is not None for sign in (transceiver, getattr(server, "server_role", None)))


async def _run_and_log(server: Any) -> None:
    try:
        outcome = await asyncio.wait_for(_run(engine_of(server)), TIME_LIMIT)
    except asyncio.TimeoutError:
        outcome = {"result": "failed", "detail": f"no reply within {TIME_LIMIT:g} s"}
    except Exception as error:
        logger.exception("The self-test could not run")
        outcome = {"result": "failed", "detail": f"{type(error).__name__}: {error}"}
    STATE.self_test = outcome
    level = logging.INFO if outcome["result"] == "clean" else logging.WARNING
    logger.log(level, "Self-test: %s (%s).", outcome["result"], outcome["detail"])


async def _run(llm: Any) -> dict[str, Any]:
    rules = dataclasses.replace(chat_rules(ROME_REQUEST), max_tokens=MAX_TOKENS)
    (engine,) = EngineCall(llm, type(llm).generate_async, _arguments(llm), False).engines(
        rules, cache_may_be_spoilt=False
    )
    turn, result = Turn(engine, upstream_vocabulary(), rules, resumes=0), None
    turn.start()
    with contextlib.suppress(TurnError):  # it is in the turn's history
        result = await turn.run(lambda texts: None)
    faults = [fault.code for fault in turn.history.faults]
    if turn.history.outcome is Outcome.CLEAN and result and result.calls:
        return {"result": "clean", "detail": "a tool call arrived with sound framing", "faults": []}
    if faults:
        return {
            "result": "failed" if "engine_error" in faults else "damaged",
            "detail": ", ".join(faults),
            "faults": faults,
        }
    return {"result": "no_call", "detail": "the framing was sound, but the model made no call", "faults": []}


def _arguments(llm: Any) -> dict[str, Any]:
    adapter = find(ADAPTER_MODULE, "get_harmony_adapter")()
    params = find("tensorrt_llm.sampling_params", "SamplingParams")(
        temperature=0.0, stop_token_ids=list(adapter.get_stop_tokens()), detokenize=False
    )
    prompt = adapter.openai_to_harmony_tokens(ROME_REQUEST["messages"], ROME_REQUEST["tools"])
    arguments = {"inputs": prompt, "sampling_params": params}
    if getattr(llm.args, "num_postprocess_workers", 0):
        module = "tensorrt_llm.executor.postproc_worker"
        args = find(module, "PostprocArgs")()
        arguments["_postproc_params"] = find(module, "PostprocParams")(post_processor=None, postproc_args=args)
    return arguments
