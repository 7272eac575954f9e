"""JupyterLab on loopback, in a real Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support.kernel import PATIENCE, wait_until

expect.set_options(timeout=PATIENCE * 1000)


class Notebook:
    def __init__(self, page):
        self.page = page
        self.cells = page.locator(".jp-Notebook .jp-Cell")

    def run(self, index):
        """Start a cell as a user does. Returns its output area."""
        self.cells.nth(index).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")
        return self.cells.nth(index).locator(".jp-OutputArea")

    def wait(self, index):
        prompt = self.cells.nth(index).locator(".jp-InputPrompt")
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"))


@contextmanager
def open_notebook(folder, sources, theme="Light", height=1400):
    kernelspec = {"name": "python3", "display_name": "Python 3"}
    cells = [nbformat.v4.new_code_cell(source.strip()) for source in sources]
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}),
        folder / "demo.ipynb",
    )
    settings = folder / "settings" / "@jupyterlab"
    for plugin, values in {
        "apputils-extension/themes": {"theme": f"JupyterLab {theme}"},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        (file := settings / f"{plugin}.jupyterlab-settings").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    homes = ("RUNTIME", "CONFIG", "DATA")
    environment = {
        **os.environ,
        **{f"JUPYTER_{name}_DIR": str(folder / name.lower()) for name in homes},
        "JUPYTERLAB_SETTINGS_DIR": str(settings.parent),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "JUPYTER_TOKEN": token,
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            info = folder / "runtime" / f"jpserver-{server.pid}.json"
            port = json.loads(wait_until(lambda: info.exists() and info.read_text(), 120))["port"]
            with sync_playwright() as playwright:
                chromium = shutil.which("chromium")
                assert chromium, "this test needs `chromium` on the PATH"
                browser = playwright.chromium.launch(executable_path=chromium)
                page = browser.new_page(viewport={"width": 1000, "height": height})
                page.set_default_timeout(PATIENCE * 1000)
                page.goto(f"http://127.0.0.1:{port}/doc/tree/demo.ipynb?token={token}")
                try:
                    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
                    yield Notebook(page)
                finally:
                    page.screenshot(path=folder / "last.png")
                    browser.close()
        finally:
            server.terminate()
