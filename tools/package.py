#!/usr/bin/env python3
"""Pack a built binary as an archive and as a wheel, each with a checksum. .ci/release runs this."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NAME = "strata-graph"
COMPLETIONS = {
    "bash": f"{NAME}.bash",
    "fish": f"{NAME}.fish",
    "powershell": f"{NAME}.ps1",
    "zsh": f"_{NAME}",
}
# A driver cannot load the code of a later NVRTC, so there is one for each major version of CUDA.
CUDA_EXTRA = ["nvidia-cuda-nvrtc>=13,<14", "nvidia-cuda-nvrtc-cu12>=12.8"]
LICENSE_FILES = ("license", "licence", "unlicense", "copying", "copyright", "notice")

Crate = dict[str, Any]


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


def linked_crates(target: str) -> list[Crate]:
    """Return the crates that the binary for a target is made of."""
    flags = f"--locked --edges normal,no-proc-macro --prefix none --target {target}"
    tree = output_of("cargo", "tree", *flags.split())
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    flags = f"--locked --format-version 1 --filter-platform {target}"
    crates = json.loads(output_of("cargo", "metadata", *flags.split()))["packages"]
    return [crate for crate in crates if (crate["name"], f"v{crate['version']}") in linked]


def third_party_licenses(crates: list[Crate]) -> str:
    """List other people's crates, and then each text of a license with the crates that have it."""
    lines = ["This program includes these crates.\n"]
    users: dict[str, list[str]] = {}
    for crate in filter(lambda crate: crate["source"], crates):
        name = f"{crate['name']} {crate['version']}"
        lines.append(f"{name}: {crate['license']} ({crate['repository'] or 'crates.io'})")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.lower().startswith(LICENSE_FILES):
                text = file.read_text(encoding="utf-8", errors="replace").strip()
                users.setdefault(text, []).append(name)
    for text, names in users.items():
        lines.append(f"\n{'=' * 80}\n{', '.join(names)}\n\n{text}")
    return "\n".join(lines) + "\n"


def write_licenses(folder: Path, crates: list[Crate]) -> None:
    folder.mkdir(parents=True)
    for file in ROOT.glob("LICENSE-*"):
        shutil.copy(file, folder)
    (folder / "LICENSE-THIRD-PARTY").write_text(third_party_licenses(crates), encoding="utf-8")


def pack_archive(folder: Path, binary: Path, completer: Path, out: Path) -> Path:
    """Add the binary and what comes with it to a folder, and pack that."""
    shutil.copy(binary, folder)
    for page in ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]:
        shutil.copy(ROOT / page, folder)
    shutil.copytree(ROOT / "docs", folder / "docs")
    (folder / "completions").mkdir()
    for shell, file in COMPLETIONS.items():
        script = output_of(completer, "completions", shell)
        (folder / "completions" / file).write_text(script, encoding="utf-8")
    kind = "zip" if binary.suffix == ".exe" else "gztar"
    return Path(shutil.make_archive(str(out / folder.name), kind, folder.parent, folder.name))


def pack_wheel(folder: Path, binary: Path, crates: list[Crate], tag: str, out: Path) -> Path:
    """Make a wheel that installs the binary itself as a script, so no Python starts with it."""
    own = next(crate for crate in crates if crate["name"] == NAME)
    stem = f"{NAME.replace('-', '_')}-{own['version']}"
    scripts = folder / f"{stem}.data/scripts"
    scripts.mkdir(parents=True)
    shutil.copy(binary, scripts)
    info = folder / f"{stem}.dist-info"
    write_licenses(info / "licenses", crates)
    fields = [
        "Metadata-Version: 2.4",
        f"Name: {NAME}",
        f"Version: {own['version']}",
        f"Summary: {own['description']}",
        f"License-Expression: {own['license']}",
        *(f"License-File: {file.name}" for file in sorted((info / "licenses").iterdir())),
        "Provides-Extra: cuda",
        *(f'Requires-Dist: {x}; extra == "cuda" and sys_platform != "darwin"' for x in CUDA_EXTRA),
        "Description-Content-Type: text/markdown",
    ]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (info / "METADATA").write_text("\n".join([*fields, "", readme]), encoding="utf-8")
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: {NAME}\nRoot-Is-Purelib: false\nTag: py3-none-{tag}\n"
    )
    output_of(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", out)
    return out / f"{stem}-py3-none-{tag}.whl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True, help="Rust's name for the platform")
    parser.add_argument("--wheel-tag", required=True, help="Python's name for it")
    parser.add_argument("--build", required=True, type=Path, help="the folder with the binary")
    parser.add_argument("--completer", required=True, type=Path, help="a binary that runs here")
    parser.add_argument("--out", required=True, type=Path)
    args = parser.parse_args()

    binary = args.build / (f"{NAME}.exe" if "windows" in args.target else NAME)
    crates = linked_crates(args.target)
    version = next(crate["version"] for crate in crates if crate["name"] == NAME)
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, f"{NAME}-{version}-{args.target}")
        write_licenses(folder, crates)
        archive = pack_archive(folder, binary, args.completer, out)
        wheel = pack_wheel(Path(scratch, "wheel"), binary, crates, args.wheel_tag, out)
    for file in [archive, wheel]:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        Path(f"{file}.sha256").write_text(f"{digest}  {file.name}\n")
        print(f"{file} ({file.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
