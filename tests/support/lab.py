"""JupyterLab on loopback, in a real Chromium."""

import functools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support.kernel import PATIENCE, wait_until

expect.set_options(timeout=PATIENCE * 1000)

_OFFLINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

# JupyterLab draws text in later animation frames, so a cell can have its number before its text.
_TEXT_IS_DRAWN = r"""node => {
    const cell = jupyterapp.shell.currentWidget.content.widgets.find(each => each.node === node);
    const area = cell.outputArea;
    return cell.model.outputs.toJSON().slice(0, area.maxNumberOutputs).every(output => {
        const plain = Object.keys(output.data ?? {}).length == 1 && output.data["text/plain"];
        const text = output.text ?? output.traceback?.join("\n") ?? (plain || "");
        const last = text.replace(/\x1b\[[0-9;]*m/g, "").trim().split(/[\r\n]/).at(-1);
        return area.node.textContent.includes(last);
    });
}"""


@functools.cache
def can_go_offline():
    """Whether the kernel can have a network namespace of its own, with loopback alone."""
    return bool(shutil.which("unshare")) and not subprocess.run([*_OFFLINE, "true"]).returncode


class Cell:
    def __init__(self, element):
        self.element = element
        self.output = element.locator(".jp-OutputArea")

    def wait(self):
        """Until it has ended. Returns the text that it shows."""
        expect(self.element.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))
        wait_until(lambda: self.element.evaluate(_TEXT_IS_DRAWN))
        return self.output.inner_text()

    def shows(self, text):
        expect(self.output).to_contain_text(text)

    def click(self, button):
        self.output.get_by_role("button", name=button, exact=True).click()


class Lab:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        self.cells = page.locator(".jp-NotebookPanel:visible .jp-Cell")

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def start(self, source):
        """Add a cell at the end, and run it as a user does."""
        index = self.page.evaluate(
            """source => {
                const model = jupyterapp.shell.currentWidget.content.model.sharedModel;
                model.addCell({cell_type: "code", source, metadata: {trusted: true}});
                return model.cells.length - 1;
            }""",
            textwrap.dedent(source).strip(),
        )
        cell = Cell(self.cells.nth(index))
        cell.element.locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")
        return cell

    def run(self, source):
        return self.start(source).wait()

    def clear(self):
        self.command("notebook:select-all")
        self.command("notebook:delete-cell")

    def press_stop(self):
        self.page.locator('[data-command="notebook:interrupt-kernel"]:visible').click()

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    @contextmanager
    def shared_copy(self):
        """The notebook as someone else opens it: saved, and not trusted. Gives its last cell."""
        self.command("docmanager:save")
        copy = nbformat.read(self.folder / "demo.ipynb", 4)
        copy.metadata["title"] = "Another's"  # which no signature here matches
        nbformat.write(copy, self.folder / "shared.ipynb")
        no_kernel = {"shouldStart": False, "canStart": False}
        self.command("docmanager:open", path="shared.ipynb", kernelPreference=no_kernel)
        try:
            self.page.wait_for_function("""() => {
                const {context, content} = jupyterapp.shell.currentWidget;
                return context.path == "shared.ipynb" && context.isReady
                    && !content.widgets.at(-1).model.trusted;
            }""")
            yield Cell(self.cells.last)
        finally:
            self.page.evaluate("() => jupyterapp.shell.currentWidget.dispose()")
            self.command("docmanager:open", path="demo.ipynb")


@contextmanager
def open_lab(folder):
    """With an empty notebook, whose kernel has no network if it `can_go_offline`."""
    kernelspec = {"name": "offline", "display_name": "Python 3", "language": "python"}
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernelspec}
        ),
        folder / "demo.ipynb",
    )
    kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    plugins = "settings/@jupyterlab/{}.jupyterlab-settings"
    for name, values in {
        "data/kernels/offline/kernel.json": {
            **kernelspec,
            "argv": _OFFLINE * can_go_offline() + kernel,
        },
        plugins.format("apputils-extension/notification"): {
            "fetchNews": "false",
            "checkForUpdates": False,
        },
        plugins.format("notebook-extension/tracker"): {"windowingMode": "none"},
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    token = secrets.token_hex(16)
    homes = ("RUNTIME", "CONFIG", "DATA")
    environment = {
        # With that variable, ipykernel would not show what C code prints.
        **{name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        **{f"JUPYTER_{name}_DIR": str(folder / name.lower()) for name in homes},
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "JUPYTER_TOKEN": token,
    }
    sockets = tempfile.TemporaryDirectory()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--expose-app-in-browser"),
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *("--LabApp.extension_manager=readonly", "--LabApp.news_url=None"),
        *("--KernelManager.transport=ipc", f"--KernelManager.ip={sockets.name}/kernel"),
    ]
    with (
        sockets,
        subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            info = folder / "runtime" / f"jpserver-{server.pid}.json"
            port = json.loads(wait_until(lambda: info.exists() and info.read_text(), 120))["port"]
            with sync_playwright() as playwright:
                chromium = shutil.which("chromium")
                assert chromium, "this test needs `chromium` on the PATH"
                browser = playwright.chromium.launch(executable_path=chromium)
                page = browser.new_page(viewport={"width": 1000, "height": 1400})
                page.set_default_timeout(PATIENCE * 1000)
                page.goto(f"http://127.0.0.1:{port}/doc/tree/demo.ipynb?token={token}")
                try:
                    expect(page.locator("#jp-main-statusbar")).to_contain_text("Python 3 | Idle")
                    yield Lab(page, folder)
                finally:
                    browser.close()
        finally:
            server.terminate()
