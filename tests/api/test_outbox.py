from earlyfill.chat.socket.outbox import Outbox
from earlyfill.protocol import Delta, Error, Status


async def test_a_slow_reader_gets_merged_deltas_and_the_latest_status():
    outbox = Outbox(limit=2000)
    for count in range(1000):
        outbox.put(Status(prefilled_tokens=count))
    for id in "a" * 1000 + "b":
        outbox.put(Delta(id=id, text="x"))
    assert [await outbox.get() for _ in range(3)] == [
        Status(prefilled_tokens=999),
        Delta(id="a", text="x" * 1000),
        Delta(id="b", text="x"),
    ]


async def test_a_full_outbox_is_emptied_and_ends_with_the_reason():
    outbox = Outbox(limit=2000)
    for _ in range(100):
        outbox.put(Error(code="bad_message", message=""))
    assert (await outbox.get()).code == "overloaded"
    assert await outbox.get() is None
