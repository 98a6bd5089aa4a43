import json
import textwrap
from types import SimpleNamespace

import pytest

from opmatrix.cli import main


@pytest.fixture
def probe(tmp_path, monkeypatch, capsys):
    """Write files into an empty project, and run `opmatrix probe` there."""
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        for name, text in ({"loader.py": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        record = tmp_path / "record.json"
        record.unlink(missing_ok=True)
        status = main(["probe", *" ".join(words).split(), "--json", str(record)])
        results = json.loads(record.read_text())["results"] if record.exists() else []
        rows = {result["name"].split()[-1]: result for result in results}
        findings = {
            (finding["kind"], f"{finding['file']}:{finding['line']}", result["name"].split()[-1])
            for result in results
            for finding in result["data"].get("findings", [])
            if not finding["accepted"]
        }
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, results=results, rows=rows, findings=findings, out=out, err=err)

    return run
