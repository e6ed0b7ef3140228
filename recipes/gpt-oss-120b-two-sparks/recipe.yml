format: trtllm-harmony-recipe
version: 1
summary: gpt-oss-120b across two Sparks, with no speculation. The model fits on one.
model: openai/gpt-oss-120b
nodes: 2
ran_on_gpu: false
options: options.yml
flags:
  backend: pytorch
  tp_size: 2  # one rank on each Spark
  max_batch_size: 4  # the playbook has 1; agents send side requests while a turn runs
  max_seq_len: 131072  # the model's whole context
settings:
  reasoning_effort: medium  # the model's own default; TensorRT-LLM's chat default is low
