"""The widgets in real JupyterLab, driven through Chromium. Set TRAINKIT_BROWSER to use a particular binary."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
from playwright.sync_api import Error, expect, sync_playwright
from tiny import until

from trainkit import list_runs

PATIENCE = 120  # seconds; only a failing test waits that long


def launch_browser(playwright):
    """A Chromium that is here already, or else one from the system's packages (in CI) or from Playwright."""
    install = [[sys.executable, "-m", "playwright", "install", "chromium"]]
    if os.environ.get("CI") and shutil.which("apt-get") and os.geteuid() == 0:
        install.insert(0, ["sh", "-c", "apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium"])
    problems = []
    for command in [None, *install]:
        try:
            if command:
                environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
                subprocess.run(command, check=True, capture_output=True, timeout=600, env=environment)
        except subprocess.SubprocessError as error:
            problems.append(f"{error} {error.stderr!r:.300}")
            continue
        names = [os.environ.get("TRAINKIT_BROWSER", ""), "chromium", "google-chrome", "chromium-browser"]
        for path in [*filter(None, map(shutil.which, names)), None]:  # None is Playwright's own
            try:
                return playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
            except Error as error:
                problems.append(str(error).splitlines()[0])
    message = f"No Chromium could be found or installed; set TRAINKIT_BROWSER. {problems}"
    pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


class Lab:
    """One notebook in one browser tab."""

    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def open(self, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / "test.ipynb")
        self.page.goto(self.url)
        self.ready()

    def ready(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        return self.output(index)

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index).locator(".jp-OutputArea")

    def click(self, name):
        self.page.get_by_role("button", name=name).first.click()

    def fill(self, label, text):
        field = self.page.get_by_label(label, exact=True).locator("visible=true")
        field.fill(text)
        field.press("Tab")

    def tab(self, name):
        self.page.locator(".tk .lm-TabBar-tab").get_by_text(name, exact=True).click()


@contextmanager
def jupyter_lab(folder, **window):
    """JupyterLab on the loopback interface, with settings of its own and no look at the network."""
    home, token = folder / ".jupyter", secrets.token_hex()
    quiet = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, settings in quiet.items():
        (path := home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(places, str(home)) | {"JUPYTER_TOKEN": token}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with sync_playwright() as playwright, launch_browser(playwright) as browser, (home / "log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            port = until(lambda: re.search(r"127\.0\.0\.1:([1-9]\d*)/lab", (home / "log").read_text()))[1]
            page = browser.new_page(**{"viewport": {"width": 1000, "height": 1400}} | window)
            page.set_default_timeout(1000 * PATIENCE)
            expect.set_options(timeout=1000 * PATIENCE)
            yield Lab(page, f"http://127.0.0.1:{port}/lab/tree/test.ipynb?token={token}", folder)
        finally:
            workers = [run.pid for run in list_runs(folder / "runs")]
            for pid in [*(child.pid for child in server.children(recursive=True)), server.pid, *filter(None, workers)]:
                with suppress(psutil.Error):
                    psutil.Process(pid).kill()
            server.wait()


SETUP = """
import threading, time, torch
from trainkit import Dashboard, LivePlot, fit, list_runs
model, data = torch.nn.Linear(4, 1), (torch.randn(64, 4), torch.randn(64, 1))

def slow(model, batch):
    time.sleep(0.02)
    return (model(batch[0]) - batch[1]).square().mean()

def pollers():
    return sum(thread.name == "trainkit-poll" for thread in threading.enumerate())
"""
DASHBOARD = SETUP + "Dashboard(model, data, loss=slow)"
POLLERS = "while pollers() != {}: time.sleep(0.1)\nprint('as expected')"
BLOCKING = "fit(model, data, loss=slow, steps=10**6, out='blocking')"
OWN_LOOP = """
with LivePlot(out="own") as plot:
    while not os.path.exists("enough"):
        plot.log(loss=torch.rand(()))
        time.sleep(0.02)
"""


def changes(picture):
    expect(picture).to_be_visible()
    expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))


def test_a_run_from_start_to_stop(tmp_path):
    with jupyter_lab(tmp_path) as lab:
        page = lab.page
        lab.open(DASHBOARD, POLLERS.format(1), POLLERS.format(0), BLOCKING, "import os" + OWN_LOOP)
        status, picture = page.locator(".tk h4 .tk-status"), page.locator(".tk img.widget-image")

        # Pick and start.
        lab.run(0)
        page.get_by_label("Threads").select_option("1")
        page.get_by_label("Optimizer").select_option(index=5)
        page.get_by_label("Schedule", exact=True).select_option("constant")
        lab.fill("Steps", "100000")
        lab.fill("Run folder", "runs/<i>$a_$b")
        expect(page.locator(".tk-call")).to_contain_text("out='runs/<i>$a_$b'")
        lab.click("Start training")
        changes(picture)
        (run,) = list_runs(tmp_path / "runs")
        assert (run.config.optimizer, run.config.schedule, run.config.threads) == ("adam", "constant", 1)
        expect(page.locator(".tk h4").filter(has_text="<i>$a_$b")).to_be_visible()

        # Steer.
        lab.click("Pause")
        expect(status).to_have_text("paused")
        paused_at = len(run.history)
        lab.fill("Learning rate", "0.0123")
        lab.click("Set rate")
        until(lambda: any(event["kind"] == "lr" for event in run.events))
        lab.click("Resume")
        until(lambda: len(run.history) > paused_at)
        assert [record["lr"] for record in run.history[paused_at - 1 : paused_at + 1]] == [1e-3, 0.0123]

        # The view survives a reload, and a second run of its cell leaves no poller.
        expect(lab.run(1)).to_have_text("as expected")
        lab.command("docmanager:save")
        until(lambda: "as expected\\n" in (tmp_path / "test.ipynb").read_text())
        page.reload()
        lab.ready()
        changes(picture)
        lab.run(0)
        expect(lab.run(2)).to_have_text("as expected")

        # The run survives a restart of the kernel, and can be found again.
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        lab.ready()
        lab.command("notebook:clear-all-cell-outputs")
        lab.run(0)
        lab.tab("Runs")
        page.locator(".tk-runs").get_by_role("button", name="Open").click()
        changes(picture)

        # A blocking run's picture is replaced in place. Meanwhile no click would arrive, so no Stop is on offer.
        output = lab.run(3)
        changes(output.locator("img"))
        expect(output.get_by_role("button")).to_have_count(0)
        expect(stop := page.locator(".tk").get_by_role("button", name="Stop")).to_be_disabled()
        lab.command("notebook:interrupt-kernel")
        expect(output).to_contain_text("interrupted")
        stop.click()
        expect(status).to_have_text("stopped")
        assert run.status == "stopped" and run.reason == "asked to stop"

        # A loop of one's own is drawn while its cell runs, and has no Stop button.
        output = lab.run(4)
        changes(output.locator("img.widget-image"))
        expect(output.get_by_role("button")).to_have_count(0)
        (tmp_path / "enough").touch()
        expect(output.locator(".jp-RenderedImage img")).to_be_visible()

        def saved():
            lab.command("docmanager:save")
            with suppress(ValueError):
                cells = json.loads((tmp_path / "test.ipynb").read_text())["cells"]
                return "image/png" in str(cells[4]["outputs"]) and cells

        cells = until(saved)
        pictures = [sum("image/png" in each.get("data", {}) for each in cell["outputs"]) for cell in cells]
        assert pictures == [0, 0, 0, 1, 1]
        printed = ["".join("".join(each.get("text", "")) for each in cell["outputs"]) for cell in cells]
        assert printed[3].count("Training on") == 1 and not any(printed[:3] + printed[4:])
