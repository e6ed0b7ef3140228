"""Runs `trtllm-serve` with the newest release's --num_serve_frontends, by the way in that WAY_IN names.

It starts no further front end. It saves what one would inherit, so that a test can start that on a port of its own.
"""

import json
import os
import sys
from pathlib import Path

import click
from tensorrt_llm.commands import serve as command

import trtllm_harmony_fix
from trtllm_harmony_fix.cli.serve import main as launcher

run_server, build_server, counts = command.serve.callback, command.OpenAIServer.__init__, []


def serve(num_serve_frontends, **flags):
    if "RIG_DIR" not in os.environ:
        sys.exit(f"front ends: {num_serve_frontends}")
    counts.append(num_serve_frontends)
    run_server(**flags)


def __init__(self, **arguments):
    llm = arguments.get("generator") or arguments["llm"]
    vars(llm.args)["num_serve_frontends"] = counts[0]
    build_server(self, **arguments)
    self.generator = llm
    inherited = {name: value for name, value in os.environ.items() if name.startswith("TRTLLM_HARMONY_")}
    Path(os.environ["RIG_DIR"], "inherited").write_text(json.dumps(inherited))


command.serve.params.append(click.Option(["--num_serve_frontends"], default=8))
command.serve.callback, command.OpenAIServer.__init__ = serve, __init__
if os.environ["WAY_IN"] == "apply":
    trtllm_harmony_fix.apply()
(launcher if os.environ["WAY_IN"] == "launcher" else command.main)()
