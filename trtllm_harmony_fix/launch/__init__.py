"""Plans a start from its command line, and checks it. Imports no TensorRT-LLM, so mistakes show in seconds."""
