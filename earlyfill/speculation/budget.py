"""All early work is paid from one budget: of forward passes, or of requests.

Each text box has an account with the budget, which also prices the box's drafts for the policy.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from itertools import accumulate, islice
from statistics import median
from typing import TypeAlias

from ..backends.interface import Control, Session
from ..core import STALE_SECONDS
from ..predictors.interface import Typing
from ..settings import Settings
from .policy import PassPolicy, Policy, RequestPolicy

# The 10th, 30th, 50th, 70th and 90th percentiles in real typing, from the last key to the submit.
_ENTER_DELAYS = (0.15, 0.21, 0.3, 0.45, 1.6)
_CLICK_DELAYS = (1.1, 1.4, 1.8, 2.2, 3.3)
_HUMAN_DELAYS = 0.05, 6  # a quicker submit is a program's, and a slower one needs no haste
_SAMPLE, _ENOUGH_DELAYS = 9, 4
_OWN_WEIGHT = 8  # of a typist's own delay, against someone else's

_USUAL_BUDGET: float = Settings.model_fields["draft_budget"].default
_LINE_PRICE = 0.2  # at that budget, as a share of the wait
_STARTING_KEYS = 32  # a message starts with this many keys' passes, as a paste is only one
_RESERVE_KEYS = 16

_UNMEASURED_SECONDS = 0.6
_LAST_PRICE, _PRICE_BY_SCARCITY = 1.0, 1.5  # of a message's last request, as a share of the wait
_WINDOW = 20  # the mean over any so many messages in a row stays within the cap
_MOST_CREDIT = 1024  # requests for messages that haven't been sent, in all
_LONG_PROMPT_CHARS = 16_000  # a shorter prompt is cached soon enough by its first draft


class Account(ABC):
    """An account pays for one box's early work, message after message."""

    def __init__(self, send_delays: deque[float]) -> None:
        self._all_delays, self._own_delays = send_delays, deque[float](maxlen=5)
        self._last_key: float | None = None  # of the message being typed, if there is one
        self._expected: tuple[float, ...] = ()

    @abstractmethod
    def left(self, likely: bool) -> int:
        """Return what a draft may still spend. One that is `likely` to be used may get more."""

    @abstractmethod
    def policy(self, typing: Typing) -> Policy: ...

    def count_key(self, typing: Typing) -> None:
        self._last_key = typing.last_key

    def pay(self) -> bool:
        """Take one request from the budget, and tell whether there was one."""
        return True

    def pay_for_warm_up(self, chars: int, drafts_follow: bool) -> bool:
        return True

    def pay_for_prefix(self, chars: int) -> bool:
        """Pay for a warm-up that comes before any key. It counts toward the message to come."""
        return True

    def time_engine(self, reply: Control) -> None:
        """Learn from a reply that has ended how long the engine takes."""

    def settle(self, was_drafted: bool) -> None:
        """The message is sent. If it `was_drafted`, one of its requests was no extra one."""
        if self._last_key is not None:
            delay = asyncio.get_running_loop().time() - self._last_key
            if _HUMAN_DELAYS[0] < delay < _HUMAN_DELAYS[1]:
                self._all_delays.append(delay)
                self._own_delays.append(delay)
        self.abandon()

    def abandon(self) -> None:
        """The message will not be sent."""
        self._last_key, self._expected = None, ()

    def _send_delays(self, assumed_until: float = math.inf) -> tuple[float, ...]:
        """Return evenly spaced percentiles of the time from this typist's last key to a submit."""
        if not self._expected:
            assumed = [*_ENTER_DELAYS * 2, *_CLICK_DELAYS] * (len(self._all_delays) < assumed_until)
            delays = sorted([*assumed, *self._all_delays, *list(self._own_delays) * _OWN_WEIGHT])
            step = len(delays) / _SAMPLE
            self._expected = tuple(delays[int((at + 0.5) * step)] for at in range(_SAMPLE))
        return self._expected


class PassBudget:
    """Only keys earn passes, so an idle box can't keep spending."""

    def __init__(self, settings: Settings) -> None:
        self.per_key, self.send_delays = settings.draft_budget, deque[float](maxlen=40)

    def open(self, session: Session) -> Account:
        return _PassAccount(self, session)


class _PassAccount(Account):
    def __init__(self, budget: PassBudget, session: Session) -> None:
        super().__init__(budget.send_delays)
        self._per_key, self._session = budget.per_key, session
        self._keys = self._passes_before = 0

    def left(self, likely: bool) -> int:
        keys = self._keys if likely else self._keys - _RESERVE_KEYS
        return max(0, int(keys * self._per_key) - self._session.state.passes + self._passes_before)

    def policy(self, typing: Typing) -> Policy:
        price = _LINE_PRICE * _USUAL_BUDGET / self._per_key
        return PassPolicy(typing.gap, self._send_delays(), self._session.state.pass_seconds, price)

    def count_key(self, typing: Typing) -> None:
        if not self._keys:
            self._keys, self._passes_before = _STARTING_KEYS, self._session.state.passes
        self._keys += 1
        super().count_key(typing)

    def settle(self, was_drafted: bool) -> None:
        self._keys = 0
        super().settle(was_drafted)


class RequestBudget:
    """Only sent messages earn requests, so one that is being typed spends on credit.

    What an abandoned message has spent becomes a debt. The next message to begin takes that over,
    which is why nobody gets more by reconnecting.
    """

    def __init__(self, settings: Settings) -> None:
        self.cap, self.keenness = settings.draft_requests, settings.draft_budget / _USUAL_BUDGET
        self.send_delays, self.first_texts = deque[float](maxlen=40), deque[float](maxlen=15)
        self._sent = deque[float](maxlen=_WINDOW - 1)  # what each has cost, the newest first
        self._open: OrderedDict[Account, tuple[float, float]] = OrderedDict()  # cost, and last key
        self._costs: Counter[float] = Counter()  # how many open messages have cost so much
        self._debt = 0.0

    def open(self, session: Session) -> Account:
        return _RequestAccount(self)

    def cost_of(self, account: Account) -> float:
        return self._open[account][0] if account in self._open else 0

    def touch(self, account: Account) -> None:
        """Take note of a key. A message that has had none for a minute counts as abandoned."""
        now = asyncio.get_running_loop().time()
        while self._open and now - next(iter(self._open.values()))[1] > STALE_SECONDS:
            self.abandon(next(iter(self._open)))
        taken_over = 0 if account in self._open else min(self._debt, math.ceil(self.cap))
        self._debt -= taken_over
        self._charge(account, taken_over)

    def left(self, account: Account) -> int:
        """A message may go one request over the cap, if those before it have stayed under it."""
        cost = self.cost_of(account)
        over = sum((each - self.cap) * n for each, n in self._costs.items() if each > self.cap)
        saved = self.cap * len(self._sent) - sum(self._sent) - over + max(0, cost - self.cap)
        spare = 0 if self._debt else min(max(saved, 0), 1)
        return max(0, int(self.cap + spare - cost + 1e-9))

    def pay(self, account: Account) -> bool:
        credit = self._debt + sum(cost * count for cost, count in self._costs.items())
        if account not in self._open or not self.left(account) or credit >= _MOST_CREDIT:
            return False
        self._charge(account, 1)
        if not (fits := self._worst_window() <= _WINDOW * self.cap + 1e-9):
            self._charge(account, -1)
        return fits

    def settle(self, account: Account, was_drafted: bool) -> None:
        """What a sent message has left of the cap repays the debt."""
        was_typed = account in self._open
        cost = max(0, self._close(account) - was_drafted)
        repaid = min(self._debt, max(0, self.cap - cost))
        self._debt -= repaid
        if was_typed:  # else it may be a request for a title, which must not earn anything
            self._sent.appendleft(cost + repaid)

    def abandon(self, account: Account) -> None:
        self._debt += self._close(account)

    def _worst_window(self) -> float:
        """Return the most that 20 messages in a row can cost, whichever open ones are sent next."""
        dearest = Counter(dict(sorted(self._costs.items(), reverse=True))).elements()
        sent = list(accumulate(self._sent, initial=0.0))
        coming = enumerate(accumulate(islice(dearest, _WINDOW)), 1)
        return max(cost + sent[min(_WINDOW - count, len(sent) - 1)] for count, cost in coming)

    def _charge(self, account: Account, requests: float) -> None:
        cost = self._close(account) + requests
        self._open[account] = cost, asyncio.get_running_loop().time()
        self._costs[cost] += 1

    def _close(self, account: Account) -> float:
        if account not in self._open:
            return 0
        cost, _ = self._open.pop(account)
        self._costs -= Counter([cost])
        return cost


class _RequestAccount(Account):
    def __init__(self, budget: RequestBudget) -> None:
        super().__init__(budget.send_delays)
        self._budget, self._was_typed = budget, False

    def left(self, likely: bool) -> int:
        return self._budget.left(self) if self._budget.keenness else 0

    def policy(self, typing: Typing) -> Policy:
        """The price of a request rises as they run out, which keeps some for the message's end."""
        budget = self._budget
        price = _LAST_PRICE / max(1, budget.left(self)) ** _PRICE_BY_SCARCITY / budget.keenness
        seconds = median(budget.first_texts or [_UNMEASURED_SECONDS])
        # Allowing for an Enter from people who click would cost most of a message's requests.
        return RequestPolicy(typing.gap, self._send_delays(_ENOUGH_DELAYS), seconds, price)

    def count_key(self, typing: Typing) -> None:
        self._budget.touch(self)
        super().count_key(typing)

    def pay(self) -> bool:
        return self._budget.pay(self)

    def pay_for_warm_up(self, chars: int, drafts_follow: bool) -> bool:
        is_worth_a_draft = chars >= _LONG_PROMPT_CHARS and not self._budget.cost_of(self)
        return (is_worth_a_draft or not drafts_follow) and self.pay()

    def pay_for_prefix(self, chars: int) -> bool:
        self._budget.touch(self)
        return self.pay()

    def time_engine(self, reply: Control) -> None:
        if reply.tokens and self._was_typed:  # a request for a title may be far quicker, or slower
            self._budget.first_texts.append(reply.first_token_seconds)

    def settle(self, was_drafted: bool) -> None:
        self._was_typed = self._last_key is not None
        self._budget.settle(self, was_drafted)
        super().settle(was_drafted)

    def abandon(self) -> None:
        self._budget.abandon(self)
        super().abandon()


Budget: TypeAlias = PassBudget | RequestBudget
BUDGETS: dict[str, type[Budget]] = {"passes": PassBudget, "requests": RequestBudget}
