"""The sampler without one-model speculation. It knows no seed, penalty or min_p."""

APPLIES = ("temperature", "top_p", "top_k")


def apply_embedding_bias(req_bias, logits):
    assert req_bias is not None and len(req_bias) == logits, "the bias is not as long as the logits"
