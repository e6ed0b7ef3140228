format: trtllm-harmony-recipe
version: 1
summary: gpt-oss-120b with Eagle3 as in NVIDIA's playbook. Prompts stop at 8192 tokens.
model: openai/gpt-oss-120b
ran_on_gpu: false
options: options.yml
flags:
  backend: pytorch
  tp_size: 1
  max_batch_size: 1
