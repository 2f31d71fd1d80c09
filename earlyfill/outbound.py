"""This module picks the proxy, if any, through which earlyfill reaches another server."""

import os
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from .errors import explained
from .settings import is_loopback


def transport_to(url: str, **options: Any) -> httpx.AsyncHTTPTransport:
    """Only https uses a proxy, so that neither unsent text nor a key reaches one in the clear.

    httpx would read the variables itself, and fail at one that this address doesn't even use.
    """
    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    is_local = is_loopback(address.hostname or "")
    is_exempt = is_local or proxy_bypass(address.netloc.rpartition("@")[2])
    if address.scheme != "https" or not proxy or is_exempt:
        return httpx.AsyncHTTPTransport(**options)
    scheme, _, place = proxy.rpartition("://")
    scheme = {"": "http", "socks": "socks5"}.get(scheme, scheme)  # GNOME writes socks://
    with explained("Can't use the proxy that HTTPS_PROXY or ALL_PROXY names"):
        return httpx.AsyncHTTPTransport(proxy=f"{scheme}://{place}", **options)


def respell_socks_proxies() -> None:
    """Libraries that use httpx read the variables themselves."""
    for name, value in os.environ.items():
        if name.lower().endswith("_proxy") and value.startswith("socks://"):
            os.environ[name] = value.replace("socks", "socks5", 1)
