"""The first code to run on another machine: it says what is installed there, in JSON.

The kernel sends this file's text, so it needs only the standard library, of any Python 3.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import sysconfig
from typing import Any

MARK = b"nbaccel-greeting "
"""Begins the answer. A login script may have printed anything before it."""
GO_ON = b"y"
VARIABLE = "_NBACCEL_GREETING"
BOOTSTRAP = (
    "import json,os,sys;"
    "os.environ.update(json.loads(sys.stdin.buffer.readline().decode()));"
    'os.execv(sys.executable,[sys.executable,"-u","-c",'
    f'"import os;exec(os.environ.pop(%r))"%"{VARIABLE}"])'
)
"""For `python -c`. The variables come on stdin, so no command line shows them, and Python starts
again, so that those which it reads at its start count. Ranks are its forks, so it is unbuffered."""


def describe(files: list[str], libraries: list[str]) -> dict[str, Any]:
    """`files` are those of the kernel's nbaccel, as paths inside the package."""
    spec = importlib.util.find_spec("nbaccel")
    home = os.path.dirname(spec.origin) if spec and spec.origin else None
    return {
        "python": "{}.{}".format(*sys.version_info),
        "nbaccel": home and _digest(home, files),
        "site": os.path.dirname(home) if home else sysconfig.get_path("purelib"),
        "libraries": {name: version(name) for name in libraries},
    }


def _digest(home: str, files: list[str]) -> str:
    digest = hashlib.sha256()
    for name in files:
        try:
            with open(os.path.join(home, name), "rb") as file:
                digest.update(file.read())
        except OSError:
            return "incomplete"
    return digest.hexdigest()


def version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def main(order: dict[str, Any]) -> None:
    sys.path[:] = filter(None, sys.path)  # A file in the home folder must not hide a module.
    facts = describe(order["files"], order["libraries"])
    facts["memory"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if order["workdir"]:
        try:
            os.makedirs(os.path.expanduser(order["workdir"]), exist_ok=True)
            os.chdir(os.path.expanduser(order["workdir"]))
        except OSError as error:
            sys.exit(f"workdir {order['workdir']!r} cannot be used: {error.strerror}")
    os.write(1, b"\n" + MARK + json.dumps(facts).encode() + b"\n")
    if os.read(0, 1) == GO_ON:
        importlib.import_module(order["module"]).main(*order["arguments"])
