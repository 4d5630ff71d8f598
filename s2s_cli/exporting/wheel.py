"""Build a wheel with an exported model and a copy of the modules that run it, none of which imports torch.

The copy is a subpackage of the model's package, so several such wheels and s2s itself can be installed together. Its
imports are relative, so the files are copied unchanged.
"""

import base64
import hashlib
import re
import time
import unicodedata
import zipfile
from importlib import metadata
from pathlib import Path

from ..config.generation import DEFAULT_EXPORT_NAME, MIN_PYTHON_VERSION
from ..data.directory import list_content_files

_PACKAGE_ROOT = Path(__file__).parents[1]
# The files that the wheel ships, as glob patterns for each directory.
_RUNTIME_PATTERNS = {
    ".": "__init__.py api.py errors.py files.py progress.py registry.py system.py",
    "cli": "__init__.py generate*.py main.py parser.py program.py serve.py tables.py terminal.py",
    "config": "*.py",
    "data": "*.py",
    "formats": "*.py",
    "generation": "__init__.py backend.py confidence.py constraints.py edit_decoder.py forced.py generator.py "
    "inputs.py lexicon.py loading.py onnx_backend.py results.py search.py segments.py selection.py "
    "sentence_decoder.py spans.py tables.py",
    "generation/server": "*.py page.html",
}
_LIBRARIES = {
    *("msgspec", "numpy", "onnxruntime", "rapidfuzz", "sentencepiece", "sentencex"),  # decoding
    *("platformdirs", "rich", "typer"),  # the command line
    *("lxml", "python-calamine", "xlrd"),  # tables
}
_EXTRAS = ("parquet", "serve")

_INIT_TEMPLATE = '''"""A model from s2s: `{package}.load().generate(lines)`."""

from pathlib import Path

PATH = Path(__file__).with_name("model")


def load(**options):
    from {package} import s2s_cli

    return s2s_cli.load(PATH, **options)
'''
_MAIN_TEMPLATE = '''"""Run `s2s generate` on this model; or `s2s serve`, if that word comes first."""

from {package} import PATH
from {package}.s2s_cli.cli import main as cli
from {package}.s2s_cli.cli.program import Program


def main():
    cli.main(Program("{program}", str(PATH)))


if __name__ == "__main__":
    main()
'''


def get_package_name(name: str, model_digest: str) -> str:
    """Return the package name for an export called `name`, with a hash suffix unless `name` is distinct without one.

    pip replaces an installed package of the same name. The default name is therefore suffixed with a hash of
    `model_digest`, and a name with characters that a package cannot have with a hash of the name itself.
    """
    name = unicodedata.normalize("NFC", name).lower()  # macOS may decompose file names
    stem = name.removeprefix("s2s")
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode())
    if name == DEFAULT_EXPORT_NAME:
        words.append(_compute_short_hash(model_digest))
    elif words in ([], ["cli"]) or not re.fullmatch(r"[a-z0-9._ -]+", stem):  # s2s_cli is s2s itself
        words.append(_compute_short_hash(name))
    return "_".join(["s2s", *words])


def _compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]


def get_program_name(package: str) -> str:
    return package.replace("_", "-")


def write_wheel(model_directory: Path, package: str) -> str:
    """Pack `model_directory` into a wheel inside it, and return the wheel's file name."""
    # Each export has a new version, since pip would otherwise keep an installed one.
    version = time.strftime("%Y%m%d%H%M%S", time.gmtime())
    dist_info = f"{package}-{version}.dist-info"
    files = {f"{package}/model/{path.name}": path.read_bytes() for path in list_content_files(model_directory)}
    files |= {f"{package}/s2s_cli/{path}": content for path, content in _read_runtime_files().items()}
    texts = {
        f"{package}/__init__.py": _INIT_TEMPLATE.format(package=package),
        f"{package}/__main__.py": _MAIN_TEMPLATE.format(package=package, program=get_program_name(package)),
        f"{dist_info}/METADATA": _format_metadata(package, version),
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nGenerator: s2s\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/entry_points.txt": f"[console_scripts]\n{get_program_name(package)} = {package}.__main__:main\n",
    }
    files |= {path: text.encode() for path, text in texts.items()}
    record_rows = [
        f"{path},sha256={_compute_record_digest(content)},{len(content)}\n" for path, content in files.items()
    ]
    files[f"{dist_info}/RECORD"] = "".join([*record_rows, f"{dist_info}/RECORD,,\n"]).encode()

    name = f"{package}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(model_directory / name, "w", zipfile.ZIP_DEFLATED) as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return name


def _read_runtime_files() -> dict[str, bytes]:
    """Return the contents of the files in `_RUNTIME_PATTERNS`, by their paths relative to the package."""
    return {
        path.relative_to(_PACKAGE_ROOT).as_posix(): path.read_bytes()
        for directory, patterns in _RUNTIME_PATTERNS.items()
        for pattern in patterns.split()
        for path in sorted((_PACKAGE_ROOT / directory).glob(pattern))
    }


def _format_metadata(package: str, version: str) -> str:
    """Return the METADATA file, which requires the same library versions as s2s."""
    s2s_metadata = metadata.metadata("s2s-cli")
    requirements = [
        requirement
        for requirement in s2s_metadata.get_all("Requires-Dist", [])
        if re.split(r"[^\w-]", requirement)[0].lower() in _LIBRARIES
        or any(f'extra == "{extra}"' in requirement for extra in _EXTRAS)
    ]
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {package}",
        f"Version: {version}",
        "Summary: A sequence-to-sequence model from s2s, which runs without torch",
        f"Requires-Python: >={MIN_PYTHON_VERSION}",
        *(f"Provides-Extra: {extra}" for extra in _EXTRAS),
        *(f"Requires-Dist: {requirement}" for requirement in requirements),
    ]
    return "".join(line + "\n" for line in lines)


def _compute_record_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
