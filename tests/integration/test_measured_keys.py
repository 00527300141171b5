"""The pixel range that a device measures reaches its exported file."""

import numpy as np
from PIL import Image

from export import Predictor, export_model
from tests.support.processes import Processes
from tests.support.tasks import make_image_task, make_stripe_images, write_task


def test_exported_file_classifies_thermal_images_with_training_scale(tmp_path, mosquitto):
    task, arrays = make_image_task(rounds={"count": 2, "min_clients": 1}), make_stripe_images("a")
    # All levels have the same high byte.
    train_frames, test_frames = (arrays[key].astype(np.uint16) + 116 * 256 for key in ("x_train", "x_test"))
    for index, (frame, label) in enumerate(zip(train_frames, arrays["y_train"], strict=True)):
        (directory := tmp_path / "thermal" / task.data.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(directory / f"{index}.png")
    with Processes(tmp_path) as processes:
        processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url)
        processes.join("a", tmp_path / "thermal", "--broker", mosquitto.url, "--allow-plain-updates").assert_success()

    predictor = Predictor(export_model("a", tmp_path / "a.onnx", state_dir=processes.state_dir).path)
    assert predictor.metadata.data["pixel_range"] == [train_frames.min(), train_frames.max()]
    labels = [task.data.classes.index(predictor.predict(frame).label) for frame in test_frames]
    assert np.mean(labels == arrays["y_test"]) >= 0.9
