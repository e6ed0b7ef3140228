"""`trtllm-harmony connect`"""

import json

import click
from pydantic import BaseModel, Field

from ..base.files import BadInput
from ..base.terminal import printable
from ..check.client import KEY_VARIABLE, Client, server_url
from .client_settings import CLIENTS, Served
from .server_pages import SECONDS, StatusPage, get_page, read_page

_ROOM_FOR_AN_AGENT = 65_536  # tokens; an agent's instructions and tools alone can take a third of that


class _Model(BaseModel):
    id: str = Field(min_length=1)


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


@click.command(epilog=f"\b\nCLIENT is one of:\n{', '.join(list(CLIENTS)[:6])},\n{', '.join(list(CLIENTS)[6:])}.")
@click.argument("client", type=click.Choice(list(CLIENTS), case_sensitive=False), metavar="CLIENT")
@click.argument("url", default="localhost:8000")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def connect(client: str, url: str, as_json: bool) -> None:
    """Print the settings that point an agent or an SDK at a running server.

    URL is localhost:8000 unless given; give the address by which the client will reach the server. The settings alone
    go to standard output. No file is written. If the server needs a key, put it in OPENAI_API_KEY: the settings name
    that variable, and never hold the key itself.
    """
    kind, server = CLIENTS[client], Client(url := server_url(url), timeout=SECONDS)
    status = read_page(
        server, "/harmony/status", StatusPage, "Only a server that trtllm-harmony-serve started has that page."
    )
    if not (context := status.context):
        raise BadInput(
            f"{url} gives no context length. It must serve gpt-oss, with this release of trtllm-harmony-fix."
        )
    if not any(hook.name == kind.switch and hook.state == "applied" for hook in status.hooks):
        raise BadInput(
            f"{client} needs the `{kind.switch}` hook, which is not in place. See {url}/harmony/status for why."
        )
    model = read_page(server, "/v1/models", _Models, "It should list the model.").data[0].id
    needs_key = bool(server.api_key) and get_page(Client(url, None, SECONDS), "/v1/models").status in (401, 403)
    served = Served(url, printable(model), context.tokens, needs_key)  # the server answers to any name
    settings, warning = kind.settings(served), None
    advice = kind.advice + (f" Your key must be in {KEY_VARIABLE} when it runs." if needs_key else "")
    if kind.has_long_prompt and context.tokens < _ROOM_FOR_AN_AGENT:
        warning = (
            f"{client} needs a context of about {_ROOM_FOR_AN_AGENT} tokens or more, but the server's "
            f"{printable(context.set_by)} allows {context.tokens}. Change that, and run this again."
        )
    if as_json:
        facts = {"client": client, "url": url, "model": served.model, "context": context.model_dump()}
        click.echo(json.dumps(facts | settings._asdict() | {"next": advice, "warning": warning}))
        return
    click.echo(f"# {url} serves {served.model}, with a context of {context.tokens} tokens.\n# {advice}", err=True)
    click.echo(settings.text)
    if warning:
        click.secho(f"Warning: {warning}", fg="yellow", err=True)
