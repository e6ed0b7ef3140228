"""The sampler without one-model speculation, once it has learnt the rest."""

APPLIES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def apply_embedding_bias(bias, logits):
    if len(bias) != logits:
        raise RuntimeError("the bias is not as long as the logits")


def request_random_seed(request):
    return request.seed


def filters(request):
    return request.min_p, request.presence_penalty, request.py_min_length + request.py_orig_prompt_len
