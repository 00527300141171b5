"""`fedbn-predict` from a video file and from cameras on loopback to a real Mosquitto."""

import json
import signal
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from fedbn.broker.events import Received
from tests.support.mqtt_client import MqttTestClient
from tests.support.onnx_files import COLORS, write_color_classifier
from tests.support.processes import Processes
from tests.support.provisioned import ProvisionedMosquitto
from tests.support.video import MjpegCamera, RtspCamera, write_video


def make_frame(color):
    return np.full((32, 48, 3), [220 * (name == color) for name in COLORS], np.uint8)


@contextmanager
def stream_colors(server, colors):
    """Send frames of the last of `colors` at 25 frames a second."""
    stop_requested = threading.Event()

    def send_frames():
        while not stop_requested.wait(0.04):
            server.send_frame(make_frame(colors[-1]))

    threading.Thread(target=send_frames, daemon=True).start()
    try:
        yield
    finally:
        stop_requested.set()


def wait_for_label(subscriber, label):
    while (prediction := json.loads(subscriber.wait_for_payload()))["label"] != label:
        pass
    return prediction


def test_video_file_reaches_home_assistant_through_provisioned_broker(tmp_path):
    colors = [color for color in COLORS for _ in range(20)]
    video_path = write_video(tmp_path / "a.mp4", map(make_frame, colors))
    with (
        ProvisionedMosquitto(tmp_path / "fleet", "pi-2", "homeassistant") as broker,
        MqttTestClient(credentials=tmp_path / "fleet/homeassistant", topics=["#"]) as home_assistant,
        Processes(tmp_path) as processes,
    ):
        home_assistant.wait_for_connect()
        arguments = ["--camera", video_path, "--publish", broker.url, "--credentials", tmp_path / "fleet/pi-2"]
        command = ["fedbn-predict", write_color_classifier(tmp_path / "a.onnx"), *arguments]
        assert "discards" not in processes.start(*command).assert_success()
        label_config, score_config, *predictions = (home_assistant.wait_for_event(Received) for _ in range(62))
        output = processes.start(*command, "--topic", "door/state").assert_success()
        assert "discards predictions on --topic 'door/state'" in output and "fedbn/NAME/predictions/pi-2" in output
    assert [json.loads(prediction.payload)["label"] for prediction in predictions] == colors
    assert {prediction.topic for prediction in predictions} == {"fedbn/default/predictions/pi-2"}
    for config in (label_config, score_config):
        assert config.topic.startswith("homeassistant/sensor/pi-2/")
        assert json.loads(config.payload).items() >= {"state_topic": predictions[0].topic, "expire_after": 60}.items()


@pytest.mark.parametrize("server_class", [RtspCamera, MjpegCamera])
def test_stream_reaches_broker_and_survives_outages_of_both(tmp_path, mosquitto, server_class):
    colors = ["red"]
    with (
        server_class("secret") as server,
        MqttTestClient(mosquitto.url, topics=["door/state"]) as subscriber,
        Processes(tmp_path) as processes,
        stream_colors(server, colors),
    ):
        arguments = [write_color_classifier(tmp_path / "a.onnx"), "--publish", mosquitto.url, "--topic", "door/state"]
        process = processes.start("fedbn-predict", *arguments, env={"FEDBN_CAMERA": server.url})
        assert wait_for_label(subscriber, "red")["input"].startswith(f"{server.name}, frame ")
        assert "libtorch" not in str(psutil.Process(process.child.pid).memory_maps())

        mosquitto.kill()
        process.wait_for_output("refused the connection")
        colors.append("green")
        process.wait_for_output("\tgreen\t")
        mosquitto.start()
        wait_for_label(subscriber, "green")

        server.disconnect()
        server.wait_for_stream(2)
        colors.append("blue")
        wait_for_label(subscriber, "blue")
        assert process.kill(signal.SIGTERM) == 128 + signal.SIGTERM
    assert "secret" not in process.output and "Traceback" not in process.output
