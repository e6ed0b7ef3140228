"""Runs upstream's command line in this process, so that its signals and exit status are its own."""

import os

from ..patcher import DoesNotFit, find
from .protection import CannotProtect, announce, protect


def run_trtllm_serve(arguments: list[str]) -> None:
    os.environ["TRTLLM_HARMONY"] = "1"  # for child processes, such as Ray's workers; it must precede MPI's start
    protect()
    try:
        main = find("tensorrt_llm.commands.serve", "main")
    except DoesNotFit as error:
        raise CannotProtect(f"TensorRT-LLM's own command cannot be loaded: {error}.") from error
    if "--help" not in arguments:
        announce()
    main(args=arguments)  # sys.argv stays ours: later releases start further front ends from it
