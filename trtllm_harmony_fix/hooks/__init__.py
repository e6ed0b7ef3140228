"""The only code that touches TensorRT-LLM: `server/` runs in its HTTP process, `worker/` in its engine's."""
