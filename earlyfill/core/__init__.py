"""Requests and the events of a reply, as plain data. This imports nothing else of ours."""

from typing import Literal, TypeAlias, get_args

Mode: TypeAlias = Literal["off", "prefill", "draft"]
MODES: tuple[Mode, ...] = get_args(Mode)  # from the least speculation to the most
