"""A real S3 server on loopback, and the environment that leads a client to it alone."""

import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import httpx

from recsys.storage import resolve_path, stores
from tests.support.servers import until

KEY, SECRET = "keyofthetests", "secretofthetests"


def program():
    """`make test-services` puts it below the environment."""
    return shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio/bin"))


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": self.folder}
        environment |= {f"MINIO_{it}": "off" for it in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
        command = [program(), "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        with (self.folder / "minio.log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, self.folder / "data"], env=environment, stdout=log, stderr=log
            )
        until(self._is_ready)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def bucket(self):
        """A new one. The environment must be in force."""
        address = resolve_path(f"s3://test-{uuid.uuid4().hex[:12]}")
        address.store.ask("make it", lambda fs: fs.mkdir(str(address)))
        return address

    def _is_ready(self):
        assert self._process.poll() is None, (self.folder / "minio.log").read_text()
        with suppress(httpx.TransportError), httpx.Client(verify=False, trust_env=False) as client:
            return client.get(f"http://127.0.0.1:{self.port}/minio/health/cluster").is_success
        return False


def forget_connections():
    stores._store_of.cache_clear()


def names_in(folder):
    return sorted(it.relative_to(folder).as_posix() for it in folder.rglob("*"))
