"""Runs upstream's command line in this process, so that its signals and exit status are its own."""

from ..patcher import DoesNotFit, find
from .protection import CannotProtect, announce, protect


def run_trtllm_serve(arguments: list[str]) -> None:
    protect()
    try:
        main = find("tensorrt_llm.commands.serve", "main")
    except DoesNotFit as error:
        raise CannotProtect(f"TensorRT-LLM's own command cannot be loaded: {error}.") from error
    if "--help" not in arguments:
        announce()
    main(args=arguments)  # sys.argv stays ours: later releases start further front ends from it
