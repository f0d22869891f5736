"""Real servers on loopback: S3 (moto), HTTP, and a Ray cluster."""

import functools
import http.server
import itertools
import os
import shutil
import socket
import tempfile
import threading
import time

import fsspec
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from datamodules import ShardDataModule, convert
from datamodules.clips import ClipLoader
from datamodules.executor import Executor
from datamodules.shards.verify import verify
from datamodules.window import Window
from dtp.policy.saved import SavedPolicy
from tests.conftest import files_in, fit, run_command, shared
from tests.generated import write_bridge


class S3Server:
    """moto keeps its objects while its server is down. This one goes down by itself after so many more requests."""

    def __init__(self):
        self.port, self.bytes_sent, self.restarts, self.restart_after = 0, 0, 0, None
        self._app, self._lock, self._connections = DomainDispatcherApplication(create_backend_app), threading.Lock(), []
        self.start()

    def start(self):
        connections = self._connections

        class Handler(WSGIRequestHandler):
            def setup(self):
                super().setup()
                connections.append(self.connection)

            def log(self, *_):
                pass

        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True, request_handler=Handler)
        self.port = self._server.port
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def stop(self):
        with self._server.socket.dup() as listening:
            self._server.shutdown()
            listening.shutdown(socket.SHUT_RDWR)  # Closing is not enough: forked loader workers hold it too.
        self._thread.join()
        for connection in self._connections:
            if connection.fileno() >= 0:
                connection.shutdown(socket.SHUT_RDWR)

    def _serve(self, environ, respond):
        with self._lock:
            if self.restart_after is not None:
                self.restart_after -= 1
                if self.restart_after == 0:
                    self.stop()
                    time.sleep(2)
                    self.start()
                    self.restarts += 1
            body = b"".join(self._app(environ, respond))
            self.bytes_sent += len(body)
        return [body]


@pytest.fixture
def s3(monkeypatch):
    server = S3Server()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (
        settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.files = fsspec.filesystem("s3", use_listings_cache=False)
    server.bucket = f"bucket-{server.port}"
    server.files.mkdir(server.bucket)
    yield server
    server.stop()


def test_conversion_and_training_on_s3_survive_a_restart_and_equal_the_local_ones(s3, tmp_path):
    source, remote = write_bridge(tmp_path / "rlds"), f"s3://{s3.bucket}/mixture/bridge"
    s3.files.put(str(source), f"{s3.bucket}/rlds", recursive=True)
    convert(source, tmp_path / "local", workers=1)

    s3.restart_after = 32
    convert(f"s3://{s3.bucket}/rlds", remote, workers=1)
    s3.restart_after = 30
    run = fit(f"s3://{s3.bucket}/mixture", tmp_path / "run", data__workers=1)

    assert s3.restarts == 2
    s3.files.get(remote, str(tmp_path / "copy"), recursive=True)
    assert files_in(tmp_path / "copy") | {".lock": b""} == files_in(tmp_path / "local")
    assert verify(remote, executor=Executor(workers=1)) == []
    assert SavedPolicy.read(run).digest == SavedPolicy.read(fit(tmp_path / "local", tmp_path / "local-run")).digest


def test_training_fetches_little_more_than_its_batches_hold(s3):
    convert(shared("open-x/rlds/bridge_dataset"), f"s3://{s3.bucket}/bridge", workers=1)
    s3.bytes_sent = 0
    data = ShardDataModule(f"s3://{s3.bucket}/bridge", window=Window(image_size=64), clip_windows=4)
    clips = map(data.training_order.clip, itertools.count())

    batch = ClipLoader(data.sources, data.window, 4, decode=False).load(list(itertools.islice(clips, 56)), 0, 56)

    assert s3.bytes_sent < 1.5 * len(batch.jpegs["primary"].data)


def test_a_url_converts_like_its_folder(tmp_path):
    source = write_bridge(tmp_path / "rlds" / "1.0.0")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        convert(f"http://127.0.0.1:{server.server_port}/rlds/1.0.0/", tmp_path / "fetched", workers=1)
        server.shutdown()

    convert(source, tmp_path / "local", workers=1)
    assert files_in(tmp_path / "fetched") == files_in(tmp_path / "local")


def test_a_ray_cluster_writes_the_same_bytes_as_the_pool(tmp_path):
    source, scratch = write_bridge(tmp_path / "rlds"), tempfile.mkdtemp()  # Ray's sockets need a short path.
    environment = os.environ | {
        "RAY_TMPDIR": scratch,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }

    result = run_command(
        "convert", source, "--out", tmp_path / "ray", "--image-size", 24, "--ray", "local", env=environment
    )

    assert result.returncode == 0, result.stderr
    assert any(os.scandir(f"{scratch}/ray/session_latest/logs"))
    shutil.rmtree(scratch)
    convert(source, tmp_path / "pool", image_size=24, workers=1)
    assert files_in(tmp_path / "ray") == files_in(tmp_path / "pool")
