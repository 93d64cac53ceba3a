"""The real server on a free loopback port: as the command, or in a thread of this process."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from recsys.cli.arguments import parse
from recsys.cli.commands import server_options
from recsys.serving.server.running import listen, lone_server, url_of

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 120


class Client(httpx.Client):
    """`process` and `log` belong to a server that runs as a command."""

    def __init__(self, url, token="", process=None, log=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # No TLS is spoken, and loading the certificates would take longer than starting a server.
        transport = httpx.HTTPTransport(verify=False, limits=httpx.Limits(keepalive_expiry=None))
        super().__init__(
            base_url=url, headers=headers, timeout=PATIENCE_SECONDS, transport=transport
        )
        self.process, self._log = process, log

    def answer(self, route, **body):
        """The JSON of an answer that must be a 200."""
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, of which there must be some."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [it for family in families for it in family.samples if it.name == name]
        found = [it.value for it in samples if labels.items() <= it.labels.items()]
        assert found, f"no {name} has {labels}"
        return sum(found)

    def log(self):
        return self._log.read_text()

    def connect(self):
        """A bare socket, for requests that no library would send."""
        return socket.create_connection(("127.0.0.1", self.base_url.port), PATIENCE_SECONDS)


def until(condition):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def options_of(export, *flags, token=""):
    _, arguments = parse(["serve", str(export), "--port", "0", *map(str, flags)])
    return replace(server_options(**arguments), token=token.encode())


@contextmanager
def serving_in_thread(export, *flags, token=""):
    """A `Client` of `recsys serve EXPORT FLAGS`, with no process to start and so no workers."""
    options = options_of(export, *flags, token=token)
    with listen(options) as listener, lone_server(options, listener) as server:
        url = url_of(listener)
        # The event loop closes the descriptor that it is given.
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        try:
            with Client(url, token) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(export, *flags, token="", command=None, cwd=None, **environment):
    """A `Client` of the command, which may be another install's. It has answered once."""
    command = command or [sys.executable, "-m", "recsys"]
    own = {"RECSYS_SERVE_TOKEN": token, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(ROOT)}
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(
            [*command, "serve", str(export), "--port", "0", *map(str, flags)],
            env=os.environ | own | environment,
            cwd=cwd,
            stdout=output,
            stderr=output,
        )

        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving at (\S+)\n", log.read_text())

        try:
            with Client(until(url)[1], token, process, log) as client:
                client.get("/health").raise_for_status()
                yield client
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]
