# NVIDIA's image plus this package. It sets no ENTRYPOINT, so the playbook's commands work on it unchanged.
ARG TAG=1.3.0rc13
FROM nvcr.io/nvidia/tensorrt-llm/release:${TAG}

COPY . /tmp/trtllm-harmony-fix
RUN /tmp/trtllm-harmony-fix/scripts/install-in-container && rm -r /tmp/trtllm-harmony-fix

# The name that this build keeps. `recipe export` writes it, so that an old export starts its own image.
ARG IMAGE=""
ENV TRTLLM_HARMONY=1 TRTLLM_HARMONY_IMAGE=${IMAGE}
