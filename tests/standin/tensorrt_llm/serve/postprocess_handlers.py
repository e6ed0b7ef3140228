import json

from openai_harmony import HarmonyError
from tensorrt_llm import ERA
from tensorrt_llm.serve.harmony_adapter import HarmonyStreamState, get_harmony_adapter


def chat_harmony_post_processor(rsp, args):
    output = rsp.outputs[0]
    message = get_harmony_adapter().harmony_output_to_openai(output.token_ids, args.tools, args.tool_choice)
    finish = "tool_calls" if "tool_calls" in message else output.finish_reason
    usage = {"completion_tokens": len(output.token_ids), "prompt_tokens_details": {"cached_tokens": rsp.cached_tokens}}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}


def chat_harmony_streaming_post_processor(rsp, args):
    if not hasattr(args, "state"):
        args.state = HarmonyStreamState(str(rsp.id), get_harmony_adapter().encoding, args.tools, args.tool_choice)
    try:
        deltas = [] if rsp._done and ERA == "A" else args.state.process_token_batch(rsp.outputs[0].token_ids_diff)
    except HarmonyError:
        deltas = []
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": rsp.outputs[0].finish_reason}] if rsp._done else []
    return [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
