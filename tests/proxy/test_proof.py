"""A page's typing is joined only to a chat that it has proved to be its own."""

import asyncio
import gc
import random

import pytest
from starlette.responses import JSONResponse

from benchmarks import service
from earlyfill.proxy.proof import Send
from earlyfill.proxy.screen import turn_of
from tests.support.application import asking, in_front_of_a_service, said
from tests.support.servers import eventually
from tests.support.visitor import screen_of, tied, visitor

QUESTION = "Why do otters hold hands when they sleep?"
STOCK = "Hello! I am a helpful assistant, and I will gladly answer your questions. How can I help?"


@pytest.fixture
def stock_replies(monkeypatch):
    monkeypatch.setattr(service, "reply_to", lambda _: STOCK)


def asked_with(app, text):
    return [each for each in app.service.requests if text in each["messages"][-1]["content"]]


async def types_in_vain(page, text="My secret?"):
    await page.press_send(text)
    return not asked_with(page.app, text)


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("first", ["hi", QUESTION])
async def test_a_stranger_whose_equal_text_arrives_first_gets_none_of_the_typing(
    app, request, first, is_stock
):
    if is_stock:
        request.getfixturevalue("stock_replies")
    async with visitor(app, "ann") as ann:
        await ann.press_send(first)
        await app.complete(asking(first, user="bob", stream=True))
        await ann.report("input", text="Typed while it is queued?")
        await ann.settle()
        await ann.complete(first)
        outcomes = [await ann.say(f"Is this Ann's secret number {n}?") for n in range(3)]
    assert [each["user"] for each in app.service.requests].count("bob") == 1
    assert outcomes == ["miss" if is_stock or first == "hi" else "draft", "draft", "draft"]


@pytest.mark.parametrize("was_sent_here", [False, True])
@pytest.mark.parametrize("greeting", ["hi", "Good morning!", "你好"])
async def test_a_greeting_proves_nothing_even_if_only_one_such_chat_is_known(
    app, stock_replies, greeting, was_sent_here
):
    async with visitor(app, "ann") as ann:
        await (ann.press_send(greeting) if was_sent_here else ann.show(greeting))
        await app.complete(asking(greeting, user="bob"))
        await ann.show(STOCK)
        assert await types_in_vain(ann)


@pytest.mark.parametrize("other", [{"user": "bob"}, {"user": "ann", "system": "Bob is a cook."}])
async def test_of_two_chats_that_look_the_same_neither_is_tied(app, stock_replies, other):
    async with visitor(app, "ann") as ann, visitor(app, **other) as bob:
        await ann.say(QUESTION)
        assert tied(app) == 1
        await bob.say(QUESTION)
        assert [await types_in_vain(each) for each in (ann, bob)] == [True, True]


async def test_a_chat_stands_against_its_twin_after_it_has_moved_on(app, stock_replies):
    async with visitor(app, "ann") as ann, visitor(app, "bob") as bob:
        await ann.say(QUESTION)
        await ann.say("And where do they sleep?")
        await bob.say(QUESTION)
        await ann.open(QUESTION, STOCK)  # her last turn is deleted
        assert await types_in_vain(ann)


async def test_a_reply_that_is_still_streaming_stands_against_a_finished_one(app, stock_replies):
    async with visitor(app, "ann") as ann:
        await ann.press_send(QUESTION)
        await app.complete(asking(QUESTION, user="bob"))
        app.service.flowing.clear()
        own = asyncio.create_task(app.complete(ann.request(QUESTION)))
        await eventually(lambda: app.service.in_flight)
        await ann.show(STOCK)
        assert await types_in_vain(ann)
        app.service.flowing.set()
        await own


@pytest.mark.parametrize(
    "shown",
    [
        ["I am Ann. " + QUESTION, "Well, Bob, they drift apart. " + STOCK],
        ["I am Bob. " + QUESTION, "Well, Ann, they drift apart. " + STOCK],
        ["Well, Bob, they drift apart. " + STOCK, "I am Bob. " + QUESTION],
    ],
)
async def test_a_chat_that_only_resembles_the_screen_is_not_tied(app, monkeypatch, shown):
    monkeypatch.setattr(service, "reply_to", lambda _: "Well, Bob, they drift apart. " + STOCK)
    await app.complete(asking("I am Bob. " + QUESTION, user="bob"))
    async with visitor(app, "ann") as ann:
        await ann.open(*shown)
        assert await types_in_vain(ann)


async def test_an_equal_last_exchange_does_not_prove_another_history(app, stock_replies):
    await app.complete(asking("My PIN is 1234.", "I will remember it.", QUESTION, user="bob"))
    async with visitor(app, "ann") as ann:
        await ann.open("What is a cat?", "A cat is a small animal.", QUESTION, STOCK)
        assert await types_in_vain(ann)


async def test_no_salt_makes_a_page_fit_a_chat_that_it_does_not_know(app):
    await app.complete(asking(QUESTION, user="bob"))
    async with visitor(app) as guesser:
        for salt in (0, 1, 2**32 - 1):
            await guesser.report("screen", salt=salt, fingerprints=" ".join(["0" * 8] * 4000))
            assert not tied(app)


async def test_a_chat_that_this_page_has_written_in_is_drafted_when_it_is_reopened(app):
    async with visitor(app, "ann") as ann:
        await ann.say(QUESTION)
        turns = ann.history[:]
        await ann.open()
        await ann.say("What do otters eat in the winter?")
        await ann.open(*turns)
        assert await ann.say("Why?") == "draft"


async def test_a_page_that_is_shown_someone_elses_chat_gives_it_no_text(app):
    turns = [QUESTION, said(await app.complete(asking(QUESTION, user="bob", stream=True)))]
    async with visitor(app, "ann") as ann:
        await ann.open(*turns)
        assert (tied(app), await types_in_vain(ann)) == (1, True)
        # She clicks, and Bob's next message happens to have her words in it.
        await ann.open(*turns)
        await ann.report("input", text="in the winter")
        await ann.report("send")
        turns.append("And what do they eat in the winter?")
        await ann.show(turns[-1], said(await app.complete(asking(*turns, user="bob", stream=True))))
        assert (tied(app), await types_in_vain(ann)) == (1, True)


async def test_a_chat_from_elsewhere_is_drafted_from_this_pages_second_message(app):
    reply = said(await app.complete(asking(QUESTION, user="ann", stream=True)))
    async with visitor(app, "ann") as ann:
        await ann.open(QUESTION, reply)
        assert [await ann.say(each) for each in ("Why?", "And then?")] == ["miss", "draft"]


async def test_a_regenerated_reply_is_proved_anew(app, monkeypatch):
    async with visitor(app, "ann") as ann:
        await ann.say(QUESTION)
        monkeypatch.setattr(service, "reply_to", lambda _: STOCK)
        await ann.open()
        await ann.show(QUESTION)
        await ann.complete(QUESTION)
        assert await ann.say("Why?") == "draft"


async def test_examples_that_the_page_never_shows_do_not_keep_it_untied(app):
    async with visitor(app, "ann") as ann:
        ann.history = ["What is two and two?", "Two and two make four."]
        await ann.say(QUESTION)
        assert await ann.say("Why?") == "draft"


async def test_a_chat_is_forgotten_after_its_hours():
    async with in_front_of_a_service(chat_memory_hours=0.5 / 3600) as app, visitor(app) as ann:
        await ann.say(QUESTION)
        assert app.metric("known_chat_bytes")
        await eventually(lambda: not app.metric("known_chat_bytes") and not tied(app))
        assert await types_in_vain(ann)


async def test_the_oldest_text_goes_when_the_memory_is_full():
    async with in_front_of_a_service(chat_memory=200_000) as app:
        pages = []
        for number in range(12):
            body = asking(question := f"{QUESTION} {number}", stream=True)
            body["messages"].insert(0, {"role": "system", "content": "x" * 30_000})
            pages.append((question, said(await app.complete(body))))
            assert app.metric("known_chat_bytes") <= 200_000
        async with visitor(app) as ann:
            for turns, is_tied in ((pages[0], False), (pages[-1], True)):
                await ann.open(*turns)
                assert tied(app) == is_tied


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        ("A **bold** word, and `code`.", ["A ", "bold", " word, and ", "code", "."]),
        ("## Steps\n1. Boil it\n2) Eat it", ["Steps", "Boil it", "Eat it"]),
        ("See [this](https://a.example/b).\nThen stop", ["See ", "this", "Then stop"]),
        ("Run:\n```py\nprint(1)\n```\nDone", ["Run:", "py", "Copy", "print", "(1)", "Done"]),
        ("<think>Hmm, so</think>It's $x^2$\n\nThat is all", ["Thought", "It’s", "That is all"]),
        ("| a b | c |\n|---|---|\n| d | e f |", ["a b", "c", "d", "e f"]),
    ],
)
def test_a_reply_is_found_whether_its_markdown_is_rendered_or_not(markdown, shown):
    turn = turn_of(markdown, is_user=False)
    screens = [screen_of(*shown), screen_of(markdown), screen_of(*shown[:-2])]
    found = [bool(each.find(turn, len(each.fingerprints))) for each in screens]
    assert found == [True, True, False]


@pytest.mark.parametrize("seed", range(6))
async def test_no_request_joins_one_visitors_typing_to_anothers_chat(app, monkeypatch, seed):
    """The visitors send the same few texts, and often get the same replies."""
    rng, usual = random.Random(seed), service.reply_to
    texts = ["hi", "Why?", QUESTION, "Tell me more about that, please."]
    replies = [
        lambda _: STOCK,
        lambda body: usual({"messages": body["messages"]}),
        lambda body: rng.choice([STOCK, STOCK + " Just ask.", "OK.", usual(body)]),
    ]
    monkeypatch.setattr(service, "reply_to", replies[seed % 3])
    names = [f"visitor{n}" for n in range(8)]

    async def pause():
        await asyncio.sleep(rng.choice([0, 0, 0.01, 0.05, 0.15]))

    async def visit(name, number):
        # Some applications tell their users apart only by the system prompt.
        identity = {"user": name} if seed % 2 else {"system": f"You are helping {name}."}
        async with visitor(app, **identity) as page:
            chats, is_sharing, report = [], number > 1, page.report

            async def report_if_sharing(*args, **fields):
                if is_sharing:
                    await report(*args, **fields)

            async def type_secret():
                await page.report("input", text=f"This is the secret of {name}.")
                await pause()

            page.report = report_if_sharing
            for _ in range(14):
                action = rng.choices(["say", "retry", "new", "reopen", "switch"], [7, 2, 2, 2, 1])[
                    0
                ]
                if action == "say" or (action == "retry" and page.history):
                    text = rng.choice(texts)
                    if action == "retry":
                        *earlier, text, _ = page.history
                        await page.open(*earlier)
                    else:
                        for frame in ("input", "send", "emptied"):
                            await page.report(frame, text=text)
                    await page.show(text)
                    await type_secret()  # while the request is in the application's queue
                    await page.complete(text)
                    chats.append(page.history[:])
                elif action == "switch":
                    await page.report("leave")
                    is_sharing = not is_sharing
                    await page.show()
                else:
                    await page.open(*(rng.choice(chats) if chats and action == "reopen" else []))
                await type_secret()

    await asyncio.gather(*(visit(name, number) for number, name in enumerate(names)))
    drafts = asked_with(app, "secret")
    assert drafts
    for body in drafts:
        assert len([name for name in names if name in str(body)]) == 1, body


async def test_a_reply_that_is_shown_in_part_is_not_taken_for_a_shorter_one(app, monkeypatch):
    monkeypatch.setattr(
        service, "reply_to", lambda body: STOCK + " Just ask." * (body["user"] == "ann")
    )
    async with visitor(app, "ann") as ann:
        await ann.press_send(QUESTION)
        for user in ("bob", "ann"):
            await app.complete(asking(QUESTION, user=user, stream=True))
        await ann.show(STOCK)
        assert await types_in_vain(ann)


@pytest.mark.parametrize("reply", ["Yes.", "```\nls\n```", "It costs $5, as our list says [1]."])
async def test_a_chat_stays_tied_through_replies_with_little_plain_text(app, monkeypatch, reply):
    async with visitor(app, "ann") as ann:
        await ann.say(QUESTION)
        monkeypatch.setattr(service, "reply_to", lambda _: reply)
        assert [await ann.say(f"And number {n}?") for n in range(3)] == ["draft"] * 3


async def test_a_page_that_only_offers_a_question_is_not_tied_to_its_code_reply(app, monkeypatch):
    monkeypatch.setattr(service, "reply_to", lambda _: "```\nls\n```")
    await app.complete(asking(offered := f"{QUESTION} {QUESTION}", user="ann"))
    async with visitor(app, "bob") as bob:
        await bob.show(offered)
        await bob.report("input", text="Mine?")
        await bob.settle()
        assert not app.metric("typing_sockets", state="tied")


async def test_a_strangers_failure_or_closing_line_costs_no_draft(app, monkeypatch):
    async def fail(_body):
        return JSONResponse({}, 400)

    with monkeypatch.context() as patch:
        patch.setattr(service, "reply_to", lambda _: "and there is no more to say.")
        await app.complete(asking("```\nx = 1\n```", user="bob"))
        patch.setattr(app.service, "answer", fail)
        await app.complete(asking(QUESTION, user="bob"))
    async with visitor(app, "ann") as ann:
        assert [await ann.say(QUESTION), await ann.say("Why?")] == ["miss", "draft"]


async def test_text_that_a_button_has_cleared_is_dropped(app, monkeypatch):
    monkeypatch.setattr("earlyfill.proxy.page.SEND_SECONDS", 0.1)

    def is_kept():
        gc.collect()
        return any(type(each) is Send and each.text == "Cleared" for each in gc.get_objects())

    async with visitor(app) as ann:
        await ann.press_send("Cleared")
        await eventually(lambda: not is_kept())
