import asyncio
import pkgutil
import socket
import sys

import click
import yaml
from tensorrt_llm import IS_LATE
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.serve.openai_server import ENGINE, OpenAIServer


@click.command()
@click.argument("model")
@click.option("--host", default="localhost")
@click.option("--port", default=8000)
@click.option("--backend", default="pytorch")
@click.option("--tool_parser")
@click.option("--tp_size", "tensor_parallel_size", default=1)
@click.option("--max_batch_size", default=8)
@click.option("--max_num_tokens", default=8192)
@click.option("--max_seq_len", type=int)
@click.option("--num_postprocess_workers", default=0)
@click.option("--extra_llm_api_options", "--config", "options", type=click.File())
def serve(model, host, port, tool_parser, options, middleware=(), **flags):
    settings = flags | (yaml.safe_load(options) if options else {})
    late = {"internal_disagg_auth_key": settings.pop("internal_request_auth_key", None)} if IS_LATE else {}
    listener = socket.socket()
    listener.bind((host, port))  # before the weights load, and without SO_REUSEADDR
    server = OpenAIServer(model=model, tool_parser=tool_parser, **{ENGINE: LLM(model=model, **settings)}, **late)
    for added in map(pkgutil.resolve_name, middleware):
        (server.app.add_middleware if isinstance(added, type) else server.app.middleware("http"))(added)
    asyncio.run(server(host, port, sockets=[listener]))


if IS_LATE:
    serve.params.append(click.Option(["--middleware"], multiple=True))


@click.command()
@click.option("-c", "--config_file")
def disaggregated(config_file):
    print(f"routing with {config_file}")
    sys.exit(7)


class ServeByDefault(click.Group):
    def resolve_command(self, ctx, args):
        return super().resolve_command(ctx, args if args[0] in self.commands else ["serve", *args])


main = ServeByDefault(commands=[serve, disaggregated])

if __name__ == "__main__":
    main()
