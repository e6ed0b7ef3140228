"""The launcher, with faults in each worker that no request is known to cause."""

UNWELCOME_PROMPT, UNWELCOME_TEXT = [1, 2, 3], "unwelcome"

if __name__ == "__worker__":
    from tensorrt_llm.executor.base_worker import BaseWorker
    from tensorrt_llm.serve import postprocess_handlers

    from trtllm_harmony_fix.hooks.in_worker import draft_budget, finish_shutdown, step_budget

    draft_budget._fill_drafts = step_budget._fit_step = finish_shutdown._busy_after_shutdown = lambda *_: 1 / 0
    enqueue, postprocess = BaseWorker._enqueue_request, postprocess_handlers.completion_stream_post_processor

    def enqueue_unless_unwelcome(self, request, *args, **kwargs):
        assert list(request.prompt_token_ids) != UNWELCOME_PROMPT, "an unwelcome prompt"
        return enqueue(self, request, *args, **kwargs)

    def postprocess_unless_unwelcome(result, args):
        assert UNWELCOME_TEXT not in result.outputs[0].text, "an unwelcome text"
        return postprocess(result, args)

    BaseWorker._enqueue_request = enqueue_unless_unwelcome
    postprocess_handlers.completion_stream_post_processor = postprocess_unless_unwelcome
elif __name__ == "__main__":
    from trtllm_harmony_fix.cli.serve import main

    main()
