import time
from types import SimpleNamespace

from tensorrt_llm.llmapi import SchedulingParams
from tensorrt_llm.serve._chat import Chat


class ChatServing(Chat):
    def __init__(self, *, model, generator, tokenizer, model_config, use_harmony, internal_disagg_auth_key):
        self.model, self.generator, self.tokenizer, self.model_config = model, generator, tokenizer, model_config
        self.use_harmony, self._internal_disagg_auth_key = use_harmony, internal_disagg_auth_key
        self._adjusted_steady_clock = SimpleNamespace(now=time.monotonic)

    def _get_scheduling_params(self, request, raw_request):
        return SchedulingParams(agent_hierarchy=request.agent_hierarchy)

    async def chat_harmony(self, request, raw_request):
        return await self._answer_gpt_oss(request, raw_request)

    async def openai_chat(self, request, raw_request):
        return await self._answer_other_model(request)
