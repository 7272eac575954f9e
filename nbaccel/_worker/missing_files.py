"""Marks the files of a package that have not travelled, so that an error can say why.

It imports no third-party module, since a script's rank imports it before the script runs.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

_NOT_HERE = ".only-on-the-kernels-machine"


def mark(code: Path, name: str) -> None:
    """A broken link: a listing has the file, reading it fails, and a rank can still write it."""
    (nowhere := code.absolute() / _NOT_HERE).mkdir(exist_ok=True)
    with suppress(FileExistsError):  # a folder into which a rank has written
        (code / name).symlink_to(nowhere / quote(name, safe=""))


def explain(errors: Iterable[tuple[BaseException, str]]) -> str:
    """If one of `errors`, each with its text, is about a file that has not travelled."""
    for error, text in errors:
        paths = [getattr(error, "filename", None), *re.findall(r"/[^\s'\":,]+", text[:2000])]
        for path in (each for each in paths if isinstance(each, str | Path)):
            with suppress(OSError, ValueError):
                name = os.path.realpath(path).partition(f"/{_NOT_HERE}/")[2]
                if name and not os.path.exists(path):
                    return (
                        f"\n{unquote(name)} has stayed on the kernel's machine: of a package, only "
                        "modules and small text files travel. Put it on this machine and open it "
                        "by its path here, or read it in the kernel and pass its content."
                    )
    return ""
