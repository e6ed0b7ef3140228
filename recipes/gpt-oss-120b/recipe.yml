format: trtllm-harmony-recipe
version: 1
summary: gpt-oss-120b for agents, with no speculation. Start here.
model: openai/gpt-oss-120b
ran_on_gpu: false
options: options.yml
flags:
  backend: pytorch
  max_batch_size: 4  # the playbook has 1; agents send side requests while a turn runs
  max_seq_len: 131072  # the model's whole context
settings:
  reasoning_effort: medium  # the model's own default; TensorRT-LLM's chat default is low
