"""A profile has what is known of an engine from its docs and its source, as plain data."""

from typing import Literal, NamedTuple


class Traits(NamedTuple):
    """These tell how an engine caches one model. The defaults are those that can do least harm."""

    # From where a prompt that parts from the cached one is computed: from that very token; from
    # a checkpoint near the end of an earlier request; from one of a few; or from its start. Where
    # that is unknown, only what precedes the last message is warmed.
    rollback: Literal["free", "checkpoints", "sparse", "none", "unknown"] = "checkpoints"
    checkpoint_tokens: int = 512  # what a change near the end of a whole request may cost
    keeps_displaced: bool = True  # in RAM, from where a later request may get it back
    may_cut: bool = True  # a prompt's start makes it drop the rest of that prompt


class EngineProfile(NamedTuple):
    cache_advice: str  # what to change if prefilling doesn't shorten the wait
    bills: bool = False  # for each request, even one that is aborted
    slots: int = 1  # the requests that it serves at once, if nobody says
    cache_per_slot: bool = False  # so one conversation's prompt displaces another's
    salts_cache: bool = False
    shows_reuse: bool = False  # its answers tell how many tokens of a prompt were cached
    step_chars: int = 4  # the least new text for a warm-up at a word's end; 0 for every key
    may_end_early: bool = False  # a stream that just stops is a reply that was cut short
    shifts_context: bool = False  # it forgets the prompt to go on past a full context
    has_slot_files: bool = False  # given a folder, it saves and restores a slot when asked
    drops_aborted: bool = False  # it may cache nothing of a prompt whose client hangs up
    tells_address: bool = False  # its only client is its operator, so an error may name it
    piece_seconds: float = 0.3  # of a prefix's pieces, for which a stranger may have to wait


PROFILES = {
    "openai": EngineProfile(
        "Turn on its prefix cache. Hosted services cache only long prefixes.", bills=True, slots=256
    ),
    "llama-server": EngineProfile(
        "Start llama-server without --no-cache-prompt.",
        cache_per_slot=True,
        shows_reuse=True,
        step_chars=0,  # a warm-up here computes nothing but the new text
        has_slot_files=True,
    ),
    "ollama": EngineProfile(
        "Keep the model loaded, with --backend-options '{\"keep_alive\": -1}', and give every "
        "client of this Ollama the same num_ctx.",
        cache_per_slot=True,
        step_chars=16,  # each request has some 50 ms of overhead
        may_end_early=True,
        shifts_context=True,
    ),
    "self-hosted": EngineProfile(
        "Turn on the server's prompt cache.", cache_per_slot=True, drops_aborted=True
    ),
    "vllm": EngineProfile(
        "Start vLLM with --enable-prefix-caching and --enable-prompt-tokens-details.",
        salts_cache=True,
        shows_reuse=True,
    ),
    "sglang": EngineProfile(
        "Start SGLang without --disable-radix-cache, and with --enable-cache-report.",
        salts_cache=True,
        shows_reuse=True,
    ),
}
