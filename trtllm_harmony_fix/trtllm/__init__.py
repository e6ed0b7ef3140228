"""The boundary with TensorRT-LLM: its names, and its engine as the backend of the service. It patches nothing."""
