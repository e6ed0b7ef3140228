from dataclasses import dataclass

from tensorrt_llm import IS_LATE

if IS_LATE:
    DEFAULT_REQUEST_PRIORITY = 0.5


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
