"""Starting and stopping: one process, or a parent and its workers.

With workers, the parent watches the user's folders, and links each model that it accepts into a
temporary folder. The workers watch those links. So there is one private copy, whose pages all
share, and a worker that is started again finds the last good model.
"""

import errno
import ipaddress
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from recsys.errors import UserError
from recsys.serving.server.app import make_app
from recsys.serving.server.events import POLL_SECONDS, EventFolder
from recsys.serving.server.metrics import ServerMetrics, share_metrics_in
from recsys.serving.server.options import TOKEN_VARIABLE, ServerOptions
from recsys.serving.server.reloading import Watched
from recsys.serving.server.served_log import ServedLog
from recsys.serving.server.service import Service
from recsys.storage import resolve_path

_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
        __package__: {"handlers": ["stderr"], "level": "INFO", "propagate": False},
    },
}
_WORKER_SILENCE_SECONDS = 120
"""A worker that imports torch on a busy machine is slow to answer its parent, and is not hung."""
_JOIN_SECONDS = 10

log = logging.getLogger(__name__)


def serve(options: ServerOptions) -> None:
    """Answer requests until SIGTERM or SIGINT, and then finish those that were begun."""
    # uvicorn raises the signal again once it has drained, and by default that would skip clean-up.
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, handler)
        listener = stack.enter_context(listen(options))
        if options.workers > 1:
            _supervise(options, listener)
        else:
            stack.enter_context(lone_server(options, listener)).run([listener])


def permitted_address(options: ServerOptions) -> tuple[socket.AddressFamily, Any]:
    """Resolve the host, and refuse one that others could reach without a token.

    A name is resolved once, so that the address that is judged is the one that is bound.
    """
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {options.host!r} is not an address: {error}.") from None
    # `localhost` may name ::1 first, where clients expect 127.0.0.1.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if ipaddress.ip_address(address[0]).is_loopback or options.token or options.allow_anonymous:
        return family, address
    raise UserError(
        f"--host {options.host} lets other machines connect. Set {TOKEN_VARIABLE} to a secret that "
        "clients send as `Authorization: Bearer SECRET`, or pass --allow-anonymous."
    )


def listen(options: ServerOptions) -> socket.socket:
    """Open the server's socket."""
    family, address = permitted_address(options)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        hint = " Choose another --port, or 0 for a free one." * (error.errno == errno.EADDRINUSE)
        raise UserError(
            f"Could not listen on port {options.port} of {options.host}: "
            f"{os.strerror(error.errno or 0)}.{hint}"
        ) from None


def url_of(listener: socket.socket) -> str:
    """Return the URL at which a socket listens."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def lone_server(options: ServerOptions, listener: socket.socket) -> Iterator[uvicorn.Server]:
    """A server with no workers, whose `run` any thread may call."""
    metrics = ServerMetrics(shared=False)
    events, served = _folders(options, metrics)
    with _watching(options, listener, metrics, None, events) as watched:
        service = Service(watched, options, metrics, served)
        app = make_app(service, _background([it.poll for it in watched], service, events), events)
        yield uvicorn.Server(_config(options, app))


def _supervise(options: ServerOptions, listener: socket.socket) -> None:
    with ExitStack() as stack:
        try:
            links = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recsys-")))
        except OSError as error:
            raise UserError(f"--workers needs a temporary folder: {error}. Set TMPDIR.") from None
        share_metrics_in(links / "metrics")
        metrics = ServerMetrics(shared=True)
        _folders(options, metrics)  # Workers would be started again and again on a bad one.
        watched = stack.enter_context(_watching(options, listener, metrics, links, None))
        config = _config(options, partial(_worker_app, options, links, os.getpid()), factory=True)
        with _polling([it.poll for it in watched], options.watch_seconds):
            _Supervisor(config, [listener]).run()


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        # While the parent holds the port, clients would connect and wait for nobody.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _worker_app(options: ServerOptions, links: Path, parent: int) -> FastAPI:
    metrics = ServerMetrics(shared=True)
    try:
        in_place, (events, served) = replace(options, max_copy_mb=0), _folders(options, metrics)
        watched = [
            Watched(role, links / role, in_place, metrics, events=events)
            for role in options.folders
        ]
    except UserError as error:
        log.error("A worker could not start, and will try again: %a", str(error))
        sys.exit(1)

    def leave_with_parent() -> None:
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGTERM)

    polls: list[Callable[[], object]] = [leave_with_parent, *(it.follow for it in watched)]
    service = Service(watched, options, metrics, served)
    return make_app(service, _background(polls, service, events), events)


def _folders(
    options: ServerOptions, metrics: ServerMetrics
) -> tuple[EventFolder | None, ServedLog | None]:
    return (
        EventFolder(resolve_path(options.events), metrics) if options.events else None,
        ServedLog(resolve_path(options.served), metrics) if options.served else None,
    )


@contextmanager
def _background(
    polls: Sequence[Callable[[], object]], service: Service, events: EventFolder | None
) -> Iterator[None]:
    """Each folder has a thread of its own, so that it doesn't wait while an export is opened."""
    with ExitStack() as stack:
        for poll in (folder.poll for folder in (events, service.log) if folder):
            stack.callback(poll, last=True)
            stack.enter_context(_polling([poll], POLL_SECONDS))
        stack.enter_context(_polling(polls, service.options.watch_seconds))
        yield


@contextmanager
def _watching(
    options: ServerOptions,
    listener: socket.socket,
    metrics: ServerMetrics,
    links: Path | None,
    events: EventFolder | None,
) -> Iterator[list[Watched]]:
    """Open the user's exports, and say what is served where."""
    with ExitStack() as stack:
        watched = []
        for role, folder in options.folders.items():
            it = Watched(
                role, resolve_path(folder), options, metrics, links and links / role, events
            )
            watched.append(stack.enter_context(closing(it)))
            metrics.stale.labels(role).set(0)
        for it in watched:
            print(f"The {it.role} is {it.folder} ({it.served.identity}).", *it.notes(), sep="\n")
        print(f"Serving at {url_of(listener)}", flush=True)
        yield watched


@contextmanager
def _polling(polls: Sequence[Callable[[], object]], seconds: float) -> Iterator[None]:
    """Call each of `polls` every so often, in a thread."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            for poll in polls:
                poll()

    thread = threading.Thread(target=repeat, name="watcher", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        # Long enough to remove a copy that is under way. Verifying a huge export is not awaited.
        thread.join(_JOIN_SECONDS)


def _config(options: ServerOptions, app: Any, factory: bool = False) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        factory=factory,
        workers=options.workers,
        ws="none",
        lifespan="on",
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than a load balancer's usual minute, or it would reuse connections as they close.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=options.patience_seconds,
        timeout_worker_healthcheck=_WORKER_SILENCE_SECONDS,
    )
