"""Real brokers on loopback, which tests can kill and restart."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.mqtt_client import MqttTestClient
from tests.support.waiting import wait_until


def find_executable(name):
    """Return the path of `name`. If it is not installed, skip the test, or fail it with FEDBN_TEST_NO_SKIPS=1."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin")
    if path is None:
        (pytest.fail if os.environ.get("FEDBN_TEST_NO_SKIPS") == "1" else pytest.skip)(f"{name} is not installed")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class BrokerProcess:
    """A broker subprocess. Its output is appended to `log_path`."""

    def __init__(self, command, port, log_path):
        self.command, self.port, self.log_path = [str(part) for part in command], port, Path(log_path)
        self.url = f"mqtt://127.0.0.1:{port}"
        self.process = None

    def spawn(self):
        with self.log_path.open("a") as log_file:
            self.process = subprocess.Popen(self.command, stdout=log_file, stderr=log_file, cwd="/")

    def wait_until_listening(self):
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port))
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command[0]} did not start: {self.log_path.read_text()}")

    def start(self):
        self.spawn()
        self.wait_until_listening()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def suspend(self):
        """Send SIGSTOP, which leaves the sockets open but unresponsive."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Mosquitto(BrokerProcess):
    """Mosquitto with anonymous access on loopback. `config_lines` are appended and override the defaults."""

    def __init__(self, directory, *config_lines):
        directory, port = Path(directory), find_free_port()
        directory.mkdir(parents=True, exist_ok=True)
        config_path = directory / f"mosquitto-{port}.conf"
        lines = [f"user {getpass.getuser()}", f"listener {port} 127.0.0.1", "allow_anonymous true", *config_lines]
        config_path.write_text("\n".join(lines) + "\n")
        super().__init__([find_executable("mosquitto"), "-c", config_path], port, config_path.with_suffix(".log"))


class NatsCluster:
    """Three NATS nodes with MQTT listeners: `.nodes` and `.urls`."""

    def __init__(self, directory):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        route_ports = [find_free_port() for _ in range(3)]
        routes = ", ".join(f"nats://127.0.0.1:{port}" for port in route_ports)
        self.nodes = []
        for index, route_port in enumerate(route_ports):
            config_path, port = directory / f"node-{index}.conf", find_free_port()
            config_path.write_text(
                f"server_name: node-{index}\n"
                f"listen: 127.0.0.1:{find_free_port()}\n"
                f'jetstream {{ store_dir: "{directory / f"node-{index}"}" }}\n'
                f"cluster {{ name: fedbn, listen: 127.0.0.1:{route_port}, routes: [{routes}] }}\n"
                f"mqtt {{ listen: 127.0.0.1:{port}, stream_replicas: 3 }}\n"
            )
            self.nodes.append(
                BrokerProcess(
                    [find_executable("nats-server"), "-c", config_path], port, config_path.with_suffix(".log")
                )
            )
        self.urls = [node.url for node in self.nodes]

    def __enter__(self):
        try:
            for node in self.nodes:
                node.spawn()
            for node in self.nodes:
                node.wait_until_listening()
            with MqttTestClient(*self.urls) as client:  # the nodes drop connections until a leader is elected
                client.wait_for_connect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
