"""Real servers on loopback, for the tests that need them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pyarrow import fs

from tests.helpers import ROOT, free_port, started, wait_until

WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".tools/bin")
KEY, SECRET = "TESTKEY7Q2W9", "test/Secret+9f3ac1d07be24"


def answers(url, headers=None):
    with suppress(OSError):
        request = urllib.request.Request(url, headers=headers or {})
        return urllib.request.urlopen(request, timeout=5).status == 200


class Seaweed:
    """An S3 server with one bucket, `lab`. It can be taken down and brought back."""

    def __init__(self, folder):
        if not WEED:
            pytest.skip("SeaweedFS is not installed")
        rights = ["Admin", "Read", "Write", "List", "Tagging"]
        user = {"name": "lab", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user | {"actions": rights}]}))
        ports = {f"{part}.port": free_port() for part in ("master", "volume", "filer", "s3")}
        ports |= {f"{name}.grpc": free_port() for name in ports}
        self.command = [WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
        self.command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self.command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
        self.command += ["-master.raftHashicorp", *(f"-{name}={x}" for name, x in ports.items())]
        self.folder, self.endpoint = folder, f"http://127.0.0.1:{ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, cwd=self.folder, **quiet)

        def ready():
            assert self.process.poll() is None
            with suppress(OSError):
                self.client.create_dir("lab")
                with self.client.open_output_stream("lab/.ready") as stream:
                    stream.write(b"yes")
                return True

        wait_until(ready)

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        """It takes connections, and answers none."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def upload(self, folder, key):
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            name = f"lab/{key}/{file.relative_to(folder)}"
            with self.client.open_output_stream(name, compression=None) as stream:
                stream.write(file.read_bytes())
        return f"s3://lab/{key}"

    def download(self, address, folder):
        root = address.removeprefix("s3://")
        for info in self.client.get_file_info(fs.FileSelector(root, recursive=True)):
            if info.is_file:
                (file := Path(folder, info.path[len(root) + 1 :])).parent.mkdir(
                    parents=True, exist_ok=True
                )
                with self.client.open_input_stream(info.path, compression=None) as stream:
                    file.write_bytes(stream.read())
        return Path(folder)


@contextmanager
def seaweed(folder):
    server = Seaweed(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def mlflow_server(folder, port=None):
    url = f"http://127.0.0.1:{port or free_port()}"
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--host", "127.0.0.1"]
    command += ["--port", url.rpartition(":")[2], "--artifacts-destination", f"{folder}/artifacts"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/server.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started(command, env=environment, stdout=subprocess.DEVNULL):
        wait_until(lambda: answers(f"{url}/health"))
        yield url
