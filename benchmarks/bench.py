"""The figures of docs/figures.md. Each compares things within this run; a time is the best of several."""

import asyncio
import functools
import gc
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import costly
import end_to_end
import fair_shares
import grammars
import long_conversation
import request_side
from openai_harmony import Role, StreamableParser

from cpu_rig import model
from support import hosts
from support.harmony import FINAL, NEXT, SOUND_CALL, THINK, TOOLS, header
from support.turns import CHECKER, VOCABULARY, options_of
from trtllm_harmony_fix.api.chat_reply import ChatStyle, ChatWriter
from trtllm_harmony_fix.harmony.events import Halt
from trtllm_harmony_fix.harmony.parser import Parser
from trtllm_harmony_fix.serving.meter import Meter
from trtllm_harmony_fix.trtllm.attempts import EngineCall, OwnRequests
from trtllm_harmony_fix.turn.runner import Turn

SIZES = (1_000, 10_000, 100_000)
FIELDS = {"model": "gpt-oss", "tools": TOOLS, "stream": True}
OPTIONS = options_of(FIELDS)
# Rows that are another row's text, read under these options.
UNDER_OPTIONS = {
    "stop strings": ("English", options_of(FIELDS | {"stop": ["\n\nObservation:", "END"]})),
    "JSON format": ("JSON answer", options_of(FIELDS | {"response_format": {"type": "json_object"}})),
}
WORDS = {
    "English": "the tide turns at noon, so we should check whether the ferry still leaves from the old harbour. "
    "If it doesn't, a later train gets there by 6 and costs about the same.\n",
    "Chinese": "潮水 在 中午 转向\uff0c 所以 我们 应该 确认 渡轮 是否 仍然 从 旧港 出发。 如果 不是 鹈鹕 火车 也 可以",
    "Hindi": "ज्वार दोपहर में बदलता है, इसलिए हमें देखना चाहिए कि नौका अभी भी पुराने बंदरगाह से चलती है या नहीं।",
    "emoji": "🦩 🧆 ok 🫎 🚢 🌊 then 🚆",
}


@functools.cache
def filler(kind, count):
    chance = random.Random(0)
    if kind == "JSON":
        rows = [
            {"id": chance.randrange(10**4), "city": chance.choice(["Rome", "Oslo"]), "ok": True}
            for _ in range(count // 10)
        ]
        return model.encode(json.dumps({"rows": rows}))
    return model.encode(" ".join(chance.choices(WORDS[kind].split(" "), k=count)))[:count]


def turn_of(kind, count):
    if kind in WORDS:
        halves = filler(kind, count)[: count // 2], filler(kind, count)[count // 2 :]
        return [*model.encode(THINK), *halves[0], *model.encode(NEXT + FINAL), *halves[1], *model.encode("<|return|>")]
    if kind == "many damaged messages":
        messages = (f"<|channel|><|channel|>analysis ??<|message|>Hm, {n}.<|end|>.\n" for n in range(count // 12))
        return model.encode("".join(messages) + SOUND_CALL)
    opening = {"JSON answer": FINAL, "JSON arguments": header(), "no <|message|>": header().removesuffix("<|message|>")}
    return [
        *model.encode(opening[kind]),
        *filler("JSON", count),
        *model.encode("<|return|>" if "answer" in kind else "<|call|>"),
    ]


def whole_characters(tokens):
    """Cutting the filler may split a character, which the other parser refuses."""
    return model.encode(model.ENCODING.decode(tokens).replace("\ufffd", ""))


def ours(steps, options):
    """As the reader drives it, but with calls held: the other parser does not check their JSON either."""
    parser = Parser(VOCABULARY, options.tools)
    for step in steps:
        if parser.skim(step) is None:
            for token in step:
                parser.read(token)
    assert not any(isinstance(event, Halt) for event in parser.finish()) and parser.position == sum(map(len, steps))


def openai_harmony(steps, options):
    parser = StreamableParser(model.ENCODING, Role.ASSISTANT)
    for step in steps:
        for token in step:
            parser.process(token)
            _ = parser.current_channel, parser.current_recipient, parser.last_content_delta


class Promise:
    """An engine result that has its next step ready at once."""

    def __init__(self, steps):
        self.steps, self.left, self.finished, self._done = iter(steps), len(steps), False, False
        self.outputs = [SimpleNamespace(token_ids=[], token_ids_diff=[], finish_reason=None, stop_reason=None)]

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        output, self.left = self.outputs[0], self.left - 1
        output.token_ids_diff = next(self.steps)
        output.token_ids += output.token_ids_diff
        if not self.left:
            self.finished, self._done, output.finish_reason = True, True, "stop"
        return self


async def our_sse(steps, options):
    params = SimpleNamespace(seed=None, stop_token_ids=[], guided_decoding=None)
    engine = OwnRequests(EngineCall(lambda **_: Promise(steps), [], params), 0)
    turn, frames = Turn(engine, VOCABULARY, options, CHECKER), []
    meter = Meter(time.monotonic(), 0, SimpleNamespace(cached_tokens=0, drafts=None, values_in_force={}), [turn])
    writer = ChatWriter(ChatStyle("gpt-oss"), meter)

    def emit(events):
        meter.note_step(0)
        frames.append(writer.write(0, events))

    frames.append(writer.closing([await turn.run(emit)]))
    assert len(turn.history.attempts) == 1


async def stock_sse(steps, options=None):
    from tensorrt_llm.serve.openai_protocol import ChatCompletionToolsParam
    from tensorrt_llm.serve.postprocess_handlers import (
        ChatCompletionPostprocArgs,
        chat_harmony_streaming_post_processor,
    )

    tools, frames = [ChatCompletionToolsParam(**tool) for tool in TOOLS], []
    args = ChatCompletionPostprocArgs(
        model="gpt-oss", tools=tools, tool_choice="auto", request_id=1, num_prompt_tokens=0
    )
    async for result in Promise(steps):
        frames += chat_harmony_streaming_post_processor(result, args)


def microseconds_a_token(works, kind, count, step_size, loop=asyncio.new_event_loop()):  # noqa: B008
    """The contenders take turns, so that a busy machine slows them alike."""
    kind, options = UNDER_OPTIONS.get(kind, (kind, OPTIONS))
    tokens = turn_of(kind, count) if kind not in WORDS else whole_characters(turn_of(kind, count))
    steps, best = [tokens[i : i + step_size] for i in range(0, len(tokens), step_size)], [float("inf")] * len(works)
    for _ in range(max(5, 50_000 // count)):
        for index, work in enumerate(works):
            started = time.perf_counter()
            loop.run_until_complete(work(steps, options)) if asyncio.iscoroutinefunction(work) else work(steps, options)
            best[index] = min(best[index], time.perf_counter() - started)
    return [1e6 * seconds / len(tokens) for seconds in best]


def speed_table(title, mine, theirs, kinds):
    print(f"\n{title}: times faster at 1k, 10k and 100k tokens (µs a token at 10k, ours and theirs)")
    for step_size in (1, 6):
        for kind in kinds:
            pairs = [microseconds_a_token([mine, theirs], kind, count, step_size) for count in SIZES]
            ratios = "".join(f"{other / own:7.1f}" for own, other in pairs)
            print(f"  {step_size} a step, {kind:<16}{ratios}   ({pairs[1][0]:.2f}, {pairs[1][1]:.2f})")


def growth_table():
    print("\nCost a token at 100k over that at 1k: decoding, and tokens to SSE text")
    for kind in ("English", "JSON arguments", "no <|message|>", "many damaged messages"):
        short, long = (microseconds_a_token([ours, our_sse], kind, count, 6) for count in (SIZES[0], SIZES[-1]))
        print(f"  {kind:<26}{long[0] / short[0]:7.2f}{long[1] / short[1]:7.2f}")


def resident_megabytes(command, host):
    """The server and its children, after some ordinary turns."""
    with hosts.serve(host, command=command) as server:
        strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
        for stream in (False, True) * 100:
            server.chat("Weather?", tools=strict if command is hosts.OURS else TOOLS, stream=stream)
        return sum(map(hosts.resident_bytes, hosts.with_children(server.process.pid))) / 1e6


def inert_pth_milliseconds():
    """What `site` spends on the line in a fresh interpreter, less what it spends on an empty file."""
    line = Path(sysconfig.get_path("purelib"), "trtllm_harmony_fix.pth").read_text()
    code = "from time import perf_counter as now; import site, sys; start = now()\n"
    code += "site.addpackage(sys.argv[1], 'x.pth', set()); print(now() - start)"
    best = []
    for content in (line, ""):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "x.pth").write_text(content)
            best.append(
                min(float(subprocess.check_output([sys.executable, "-S", "-c", code, folder])) for _ in range(30))
            )
    return 1e3 * (best[0] - best[1])


def main():
    host, main_kinds = "real" if os.environ.get("TRTLLM_SRC") else "B", ["English", "JSON answer", "JSON arguments"]
    gc.freeze()
    speed_table("Decoding, against StreamableParser", ours, openai_harmony, [*main_kinds, "Chinese", "Hindi", "emoji"])
    growth_table()
    if host == "real":
        asyncio.run(stock_sse([model.encode(SOUND_CALL)]))
        gc.freeze()
        speed_table("Tokens to SSE text, against stock", our_sse, stock_sse, [*main_kinds, "Chinese", *UNDER_OPTIONS])
        end_to_end.report()
        fair_shares.report()
    request_side.report(host)
    costly.report(host)
    grammars.report()
    long_conversation.report(host)
    added = resident_megabytes(hosts.OURS, host) - resident_megabytes(hosts.STOCK, host)
    print(f"\nMemory added to the server ({'the rig' if host == 'real' else 'the stand-in'}): {added:.0f} MB")
    print(f"Start-up added by the inert .pth line: {inert_pth_milliseconds():.2f} ms")


main()
