"""This module defines `warm`."""

import asyncio

import click
import httpx

from ..errors import SetupError, explained
from ..launcher.commands import current_folder
from ..launcher.prefix_files import Found, SavedPrefix, all_prefixes
from ..launcher.warm_ahead import warm_ahead
from ..outbound import transport_to
from ..proxy.routes import SIGN_PATH
from ..settings import Settings, check_url, without_secrets
from ..text import well_formed
from .flags import read_settings


@click.command()
@click.option(
    "--url",
    metavar="URL",
    help="Instead, tell this `serve --api` that someone is about to write. "
    "Its key is taken from EARLYFILL_API_KEY.",
)
def warm(url: str | None) -> None:
    """Warm the prefix that `earlyfill run` has saved for this folder, and wait until that is done.

    It leaves an engine alone while a chat may be using it, so a shell hook can call it freely.
    """
    if url:
        asyncio.run(_tell(url))
        return
    newest: dict[str, Found] = {}  # on one engine, a second prefix would displace the first
    for found in all_prefixes():
        urls = found.prefix.settings.get("backend_url")
        if urls and found.prefix.folder == well_formed(str(current_folder())):
            newest.setdefault(str(urls), found)
    if not newest:
        click.echo("earlyfill warmed nothing, since this folder has no saved prefix.", err=True)
    for found in newest.values():
        settings = _settings_for(found.prefix)
        if settings.backend == "openai" or settings.chosen_mode == "off":
            outcome = "warmed nothing, since the service may bill or the mode was off"
        else:
            outcome = asyncio.run(warm_ahead(found, settings))
        click.echo(f"earlyfill {outcome}.", err=True)


def _settings_for(saved: SavedPrefix) -> Settings:
    """The key in this shell may be another engine's."""
    settings = read_settings(saved.settings | {"api": True, "holdout": 0})
    named = read_settings({"backend": settings.backend}).backend_url
    is_other = named and sorted(map(without_secrets, named)) != sorted(settings.backend_url)
    is_its_key = saved.had_backend_key and not is_other
    return settings if is_its_key else settings.model_copy(update={"backend_key": None})


async def _tell(url: str) -> None:
    with explained("--url can't be used"):
        check_url(url)
    key, base = read_settings({}).api_key, without_secrets(url).removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
    try:
        async with httpx.AsyncClient(transport=transport_to(url), trust_env=False) as http:
            answer = await http.post(base + SIGN_PATH, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL):
        raise SetupError(f"{base} isn't answering.") from None
    if answer.status_code == 401:
        raise SetupError(f"{base} wants its key in EARLYFILL_API_KEY.")
    if answer.status_code != 202:
        raise SetupError(
            f"{base} answers with {answer.status_code}. Is it `earlyfill serve --api`?"
        )
