import pytest

from opmatrix.report.files import read_json, write_json, write_markdown
from opmatrix.report.model import Record, Result
from opmatrix.report.redaction import redact, safe
from opmatrix.report.terminal import print_table
from opmatrix.text import one_line, plain


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://me:pw@host.invalid/simple", "https://***@host.invalid/simple"),
        ("git+https://ghp_abc@host.invalid/a.git@main", "git+https://***@host.invalid/a.git@main"),
        ("http://me:p@ss/word@host.invalid/", "http://***@host.invalid/"),
        ("(https://host.invalid/a.whl?Signature=abc&x=1) failed", "(https://host.invalid/a.whl?***) failed"),
        ("Authorization: Basic bWU6cHc9PQ==", "Authorization: Basic ***"),
        ("sent Bearer abc.def.ghi", "sent Bearer ***"),
        ("login(api_key='abc', user=1)", "login(api_key='***', user=1)"),
        ("password=12345 DB_PASSWORD=1234 --api-key 123", "password=*** DB_PASSWORD=*** --api-key ***"),
        ("{'password': 'a b', 'user': 'me'}", "{'password': '***', 'user': 'me'}"),
        ('{"api_key":"abc"}', '{"api_key":"***"}'),
        ("X-Api-Key: abc, then --token abc", "X-Api-Key: ***, then --token ***"),
        ("through me:pw@proxy.invalid:3128", "through ***@proxy.invalid:3128"),
        ("--env BOS_SK=abc --env MODE=fast", "--env BOS_SK=*** --env MODE=fast"),
        ('{"secret_key": "a", "ak": "b"} sk=c', '{"secret_key": "***", "ak": "***"} sk=***'),
        ("AWS_SECRET_ACCESS_KEY: a, password = b", "AWS_SECRET_ACCESS_KEY: ***, password = ***"),
        ("Cookie: a=1; b=2\nnext", "Cookie: ***\nnext"),
        ("authorization: bce-auth-v1/a/2024/host/b", "authorization: ***"),
        ("--env 'DB_PASSWORD=a b' --cell old", "--env 'DB_PASSWORD=***' --cell old"),
        ("{'sessionToken': b'a', \"clientSecret\":12}", "{'sessionToken': b'***', \"clientSecret\":***"),
        ('\\"password\\": \\"a b\\", x', '\\"password\\": \\"***\\", x'),
        ('environ["HF_TOKEN"] = "a\\"b"', 'environ["HF_TOKEN"] = "***"'),
        ("Error: password:1234", "Error: password:***"),
    ],
)
def test_credentials_in_text(text, redacted):
    assert redact(text) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "http://host.invalid:8080/a@b",
        "flash_mask @ file:///w/a.whl",
        "me@host, 12.9",
        "cast(per_token=True, token=17)",
        "MAX_TOKENS=128 USE_AUTH=1",
        "a per-token cast, at token: 3",
        "cuda:12.9@sha256:abc",
        "KeyError: 'key'",
        "Case(sq=1, sk=4096, tokens=(5, 0)), key=Tensor, num_key_value_heads=heads",
        "the backward pass: dq is wrong, mask: causal, task=dense",
        "if password == other: std::token::get",
        "secret.py:12: tests/test_a.py::test_token::x",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_secrets_of_the_environment(monkeypatch):
    monkeypatch.setenv("BOS_SK", "s3cr3t-one")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:s3cr3t%21two@host.invalid/simple")
    monkeypatch.setenv("USE_TOKEN", "1")
    monkeypatch.setenv("TOKENIZERS_CACHE", "/data/cache")
    monkeypatch.setenv("https_proxy", "me:s3cr3t-three@proxy.invalid:3128")
    assert redact("s3cr3t-one s3cr3t!two s3cr3t-three 12.1 /data/cache") == "*** *** *** 12.1 /data/cache"


def test_a_secret_is_masked_before_the_text_is_cut():
    text = safe("x" * 7000 + " https://me:" + "s3cr3t" * 600 + "@host.invalid " + "x" * 100_000)
    assert "s3cr3t" not in text
    assert len(text) < 20_000


@pytest.mark.parametrize("write", [write_json, write_markdown])
def test_every_record_is_scrubbed_as_it_is_written(tmp_path, monkeypatch, write):
    monkeypatch.setenv("HUB_TOKEN", "s3cr3t-one")
    text = "https://me:s3cr3t-two@host.invalid s3cr3t-one"
    write(Record("probe", [Result("a", "failed", "fake", text, text, {"b": [text]})], {"c": text}), tmp_path / "record")
    written = (tmp_path / "record").read_text()
    assert "https://***@host.invalid ***" in written
    assert "s3cr3t" not in written


def test_a_weak_password_leaves_the_record_readable(tmp_path, monkeypatch):
    for name, value in {"A_PASSWORD": "passed", "B_PASSWORD": "opmatrix", "CACHE_KEY": "new+flash_mask"}.items():
        monkeypatch.setenv(name, value)
    record = Record("matrix", [Result("new+flash_mask", "passed", "fake")])
    write_json(record, tmp_path / "record")
    assert read_json(tmp_path / "record") == record


@pytest.mark.parametrize("show", [plain, one_line])
def test_no_cut_goes_through_a_credential(show):
    for before in range(0, 60, 7):
        assert "CR3T" not in show(f"{'x' * before} https://me:{'S3CR3T' * 9}@host.invalid {'y' * 500}", 150)


@pytest.mark.parametrize("command", ["::error::x", "  ::stop-commands::x", "a ##[error]x", "##vso[task.complete]"])
def test_outside_text_is_no_workflow_command(command, capsys):
    print(plain(f"first\n{command}"), one_line(f"\n{command}"), sep="\n")
    print_table(["name"], [[f"{'x' * 125} {command}"]])
    lines = capsys.readouterr().out.splitlines()
    assert not [line for line in lines if line.lstrip().startswith("::") or "##[" in line or "##vso[" in line]
