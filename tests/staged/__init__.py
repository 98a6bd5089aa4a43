"""Small installs, wheels and tools made by hand, for the tests of the doctor and of `nox -s gpu`."""

import base64
import hashlib
import textwrap
import zipfile
from pathlib import Path

from opmatrix.matrix.distributions import describe

H100 = "0, GPU-aaaa-1111, 9.0, 81559 MiB, 575.57.08, NVIDIA H100 80GB HBM3"


def metadata(name, version, requires=(), **fields):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"{key.replace('_', '-')}: {value}" for key, value in fields.items()]
    return "\n".join([*lines, *(f"Requires-Dist: {line}" for line in requires), ""])


def wheel(folder, name, version, requires=(), files=(), tag="py3-none-any", **fields):
    """A wheel that is not marked as a fake. `files` are empty."""
    stem = f"{name.replace('-', '_')}-{version}"
    contents = dict.fromkeys(files, "")
    contents[f"{stem}.dist-info/METADATA"] = metadata(name, version, requires, **fields)
    contents[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    contents[f"{stem}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in [*contents, f"{stem}.dist-info/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in contents.items():
            archive.writestr(file, text)
    return path


def tool(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def nvidia_smi(folder, gpus=(H100,), cuda="12.9"):
    listing = "; ".join(f"echo '{line}'" for line in gpus)
    tool(
        folder,
        "nvidia-smi",
        f"if [ $# = 0 ]; then echo '| Driver Version: 1  CUDA Version: {cuda} |'; else {listing}; fi",
    )


def nvcc(folder, release):
    tool(folder, "nvcc", f"echo 'Cuda compilation tools, release {release}, V{release}.41'")


class Site:
    """A folder laid out like site-packages."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, path, text=""):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(textwrap.dedent(text))

    def prepend(self, path, text):
        self.write(path, textwrap.dedent(text) + "\n" + (self.folder / path).read_text())

    def distribution(self, name, version, *requires):
        self.write(f"{name.replace('-', '_')}-{version}.dist-info/METADATA", metadata(name, version, requires))

    def install(self, name, version, files, *requires):
        """As an installer does it: over whatever is there, and with a RECORD, whose path is returned."""
        self.distribution(name, version, *requires)
        lines = []
        for path, text in files.items():
            self.write(path, text)
            content = (self.folder / path).read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            lines.append(f"{path},sha256={digest},{len(content)}\n")
        record = self.folder / f"{name.replace('-', '_')}-{version}.dist-info/RECORD"
        record.write_text("".join(lines))
        return record

    def fakes(self, *names):
        """Copies, so that a test can break them."""
        for fake in map(describe, names):
            for target, source in fake.files().items():
                self.write(target, source.read_text())
            for target, text in fake.written.items():
                self.write(target, text)
            self.distribution(fake.name, fake.version, *fake.pyproject["project"].get("dependencies", []))
