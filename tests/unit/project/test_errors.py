"""The doctor and the probe read a chain of exceptions in one way."""

import json

import pytest

from opmatrix.errors import innermost


def refuse():
    raise RuntimeError("needs deep_ep")


@pytest.mark.parametrize(
    ("handler", "rewords"),
    [
        ("raise RuntimeError('needs deep_ep')", True),
        ("refuse()", True),
        ("json.loads('')", False),
        ("import another", False),
        ("[][0]", False),
    ],
)
def test_a_handler_rewords_an_error_or_tries_something_else(tmp_path, monkeypatch, handler, rewords):
    (tmp_path / "another.py").write_text("raise OSError('no device')")
    (tmp_path / "first.py").write_text(source := f"try:\n    import not_there\nexcept ImportError:\n    {handler}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Exception) as caught:
        exec(
            compile(source, str(tmp_path / "first.py"), "exec"), {"__name__": __name__, "refuse": refuse, "json": json}
        )
    assert innermost(caught.value, lambda frame: frame.f_globals is globals()) is (
        caught.value.__context__ if rewords else caught.value
    )
