import json

import pytest

from earlyfill import SetupError
from earlyfill.bench.traces import generate_traces, read_traces

TRACE = {
    "id": "a",
    "events": [[0, 0, 0, "🙂"], [140, 1, 0, "o\u2028"], [390, 1, 1, ""], [520, 1, 0, "i"]],
    "submit_ms": 810,
    "text": "🙂i\u2028",
}
LINE = json.dumps(TRACE, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_a_bom_crlf_and_blank_lines(tmp_path, encoding):
    path = tmp_path / "traces.jsonl"
    path.write_bytes(f"{LINE}\r\n \r\n\r\n{LINE}".encode(encoding))
    assert [trace.text for trace in read_traces(path)] == [TRACE["text"]] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 is not a trace: Invalid JSON"),
        (json.dumps({**TRACE, "text": "other"}), "line 2.*don't add up"),
        (json.dumps({**TRACE, "submit_ms": 5}), "line 2.*time order"),
        (json.dumps({"id": 81, "turns": []}), "line 2.*events: Field required"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = tmp_path / "traces.jsonl"
    path.write_text(f"{LINE}\n{line}\n", encoding="utf-8")
    with pytest.raises(SetupError, match=message):
        read_traces(path)


def test_generated_typing_is_repeatable_and_has_corrections():
    traces = generate_traces(12)
    assert traces == generate_traces(12)
    assert any(event.deleted for trace in traces for event in trace.events)
