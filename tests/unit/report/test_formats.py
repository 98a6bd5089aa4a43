import json
import os
import re

import pytest
from markdown_it import MarkdownIt

from opmatrix.errors import UsageError
from opmatrix.report import markdown, terminal
from opmatrix.report.files import read_json, write_json, write_markdown
from opmatrix.report.model import Record, Result
from opmatrix.text import one_line, plain

RECORD = Record(
    "check",
    [
        Result("deep_gemm/a", "passed", "real", "margin 0.50", data={"margins": {"d": 0.5}}),
        Result("deep_gemm/b", "failed", "real", "wrong", "wrong\nReplay: opmatrix check"),
        Result("deep_ep", "not run", "real", "needs 2 GPUs"),
    ],
    {"seed": 0, "hardware": {"gpus": ["H100", "H100"]}},
)
HOSTILE = [
    "\x1b[2J\x1b]0;title\x07\x9b1m\x00\r\u202e\u2028\udc80",
    "[bold red]x[/] [/nothing] :smile:",
    "<script>alert(1)</script> ![x](http://example.invalid/x.png) **bold** @someone",
    "a | b \\| c ` d `` e\n```\n# heading\n````\n| x |\n",
    "`" * 1000,
    "\x1b" * 3_000_000,
]
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\u2028\udc80]")


@pytest.fixture(params=HOSTILE, ids=["control", "rich", "html", "fences", "backticks", "megabytes"])
def hostile(request):
    text = request.param
    return Record(text, [Result(text, "failed", "impl", text, text, {text: [text]})], {text: text})


@pytest.fixture
def file(tmp_path):
    write_json(RECORD, tmp_path / "record.json")
    return tmp_path / "record.json"


def test_hostile_text_in_json(hostile, file):
    write_json(hostile, file)
    assert file.stat().st_size < 200_000
    assert not CONTROL.search(json.dumps(json.loads(file.read_text()), ensure_ascii=False))


def test_hostile_text_in_markdown(hostile, tmp_path):
    write_markdown(hostile, tmp_path / "record.md")
    text = (tmp_path / "record.md").read_text(encoding="utf-8")
    assert len(text) < 50_000
    assert not CONTROL.search(text)
    tags = re.compile(r"<\w+")
    as_html = MarkdownIt("commonmark").enable("table").render
    harmless = Record("x", [Result("x", "failed", "impl", "x", "x")], {"x": "x"})
    assert tags.findall(as_html(text)) == tags.findall(as_html(markdown.render(harmless)))


def test_hostile_text_on_the_terminal(hostile, capsys):
    out, [result] = terminal.console(), hostile.results
    out.print(terminal.result_line(result))
    terminal.print_detail(out, result)
    text = capsys.readouterr().out
    assert len(text) < 20_000
    assert not CONTROL.search(text)
    assert one_line(result.summary)[:30] in text


def test_markdown_lists_failures_first_and_stays_bounded_under_many():
    rows = [line for line in markdown.render(RECORD).splitlines() if "| real |" in line]
    assert [row.split("|")[1].strip() for row in rows] == ["**failed**", "not run", "passed"]
    text = markdown.render(Record("check", [Result(f"{n}", "failed", "real", "", "x" * 10**5) for n in range(100)]))
    assert len(text) < 300_000
    assert "in the JSON record only" in text


@pytest.mark.parametrize("limit", [0, 5, 40, 41, 100, 1000])
@pytest.mark.parametrize("text", ["", "short\n\ttext é 漢", "ab" * 60, "\x00" * 70, "x" * 10**5])
def test_plain_keeps_its_limit_and_changes_nothing_the_second_time(text, limit):
    once = plain(text, limit)
    assert len(once) <= limit
    assert plain(once, limit) == once


def test_a_long_text_keeps_both_ends_and_says_how_much_is_gone():
    head, gone, tail = re.split(
        r" \[\.\.\. ([\d,]+) characters left out \.\.\.\] ", plain(f"cause{'.' * 9992}end", 100)
    )
    assert (head[:5], tail[-3:]) == ("cause", "end")
    assert len(head) + int(gone.replace(",", "")) + len(tail) == 10_000


@pytest.mark.parametrize(
    ("results", "line"),
    [
        ([], "FAILED: nothing ran (0 passed, 0 failed, 0 not run)"),
        ([("not run", "real")], "FAILED: nothing ran (0 passed, 0 failed, 1 not run)"),
        ([("passed", "real"), ("not run", "fake")], "OK: 1 passed, 0 failed, 1 not run"),
        ([("passed", "fake")], "OK: 1 passed, 0 failed, 0 not run (on fakes)"),
        ([("passed", "fake"), ("failed", "real")], "FAILED: 1 passed, 1 failed, 0 not run (partly on fakes)"),
    ],
)
def test_verdict(results, line):
    assert terminal.verdict(Record("check", [Result("name", *result) for result in results])) == line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_reads_back_however_it_was_saved(file, encoding):
    file.write_text(file.read_text().replace("\n", "\r\n"), encoding=encoding)
    assert read_json(file) == RECORD


def test_json_is_strict(file):
    write_json(Record("check", [], {"margins": [float("nan"), float("-inf"), 0.5]}), file)
    document = json.loads(file.read_text(), parse_constant=pytest.fail)
    assert (document["schema"], document["results"], document["ok"]) == (1, [], False)
    assert document["context"]["margins"] == ["nan", "-inf", 0.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_cut_short_anywhere_says_so(file, encoding):
    whole = file.read_text().rstrip()
    for length in range(1, len(whole), 7):
        file.write_text(whole[:length], encoding=encoding)
        with pytest.raises(UsageError, match="cut short"):
            read_json(file)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"# opmatrix check", "not JSON"),
        (b"\x1f\x8b\x08\xff", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1, 2]", "not an opmatrix record"),
        (b'{"schema": 1, "results": []}', "not an opmatrix record"),
    ],
    ids=["empty", "markdown", "gzip", "deep", "list", "another tool's"],
)
def test_a_file_that_is_not_ours(file, content, words):
    file.write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_json(file)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"schema": 1', '"schema": 2', "has schema 2.*Upgrade opmatrix"),
        ('"schema": 1', '"schema": "1"', "'schema' is '1', not the number 1"),
        ('"results"', '"findings"', "'results' is missing"),
        ('"results": [', '"results": [7, ', "in result 1, it is not an object"),
        ('"failed"', '"broken"', "in result 2, 'status' is 'broken'"),
        ('"wrong"', "7", "in result 2, 'summary' is not text"),
        ("deep_gemm/b", "deep_gemm/a", "2 results are named 'deep_gemm/a'"),
    ],
)
def test_a_newer_or_damaged_record(file, old, new, words):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UsageError, match=words):
        read_json(file)


def test_paths_that_cannot_be_used(file):
    with pytest.raises(UsageError, match="Cannot read"):
        read_json(file.parent)
    with pytest.raises(UsageError, match="Cannot write"):
        write_json(RECORD, file / "below-a-file.json")


def test_a_write_that_fails_leaves_the_old_record_and_nothing_else(file, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(UsageError, match="No space left"):
        write_json(Record("check", []), file)
    assert read_json(file) == RECORD
    assert list(file.parent.iterdir()) == [file]


def test_a_link_or_a_pipe_is_written_through_and_not_replaced(file):
    link, pipe = file.with_name("latest.json"), file.with_name("pipe")
    link.symlink_to(file)
    write_json(Record("doctor", []), link)
    assert read_json(file).command == "doctor"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_json(RECORD, pipe)
        assert json.load(reader)["command"] == "check"


def test_a_log_behind_a_descriptor_is_added_to(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("earlier", file=log, flush=True)
        write_markdown(RECORD, f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_text().startswith("earlier\n# `opmatrix check`")


def test_a_private_record_stays_private(file):
    file.chmod(0o600)
    write_json(RECORD, file)
    assert file.stat().st_mode & 0o777 == 0o600
