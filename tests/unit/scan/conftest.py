import json
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from opmatrix.cli import main


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def write(files, below="."):
        for name, text in files.items():
            (file := Path(below, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return below

    return write


@pytest.fixture
def wheel(write):
    def wheel(files, name="paddlefleet_ops-9.0-py3-none-any.whl"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for file, text in files.items():
                archive.writestr(file, textwrap.dedent(text))
        return name

    return wheel


@pytest.fixture
def scan(write, capsys):
    """Takes the text of app.py, or a table of files."""

    def scan(files, *options):
        write({"app.py": files} if isinstance(files, str) else files, "project")
        Path("record.json").unlink(missing_ok=True)
        status = main(["scan", "project", "--json", "record.json", *options])
        results = json.loads(Path("record.json").read_text())["results"] if status != 2 else []
        findings = [finding for result in results for finding in result["data"].get("findings", ())]
        return SimpleNamespace(
            status=status,
            text="".join(capsys.readouterr()),
            names={" or ".join(each["data"]["names"]): each["data"] for each in results if "names" in each["data"]},
            findings=findings,
            fatal=sorted((each["line"], each["name"]) for each in findings if each["is_fatal"]),
        )

    return scan
