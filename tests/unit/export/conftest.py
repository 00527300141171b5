import shutil

import pytest

from tests.support.exports import export_digit_classifier


@pytest.fixture(scope="session")
def exported_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("digit-classifier")
    return {bn: export_digit_classifier(directory / f"{bn}.onnx", bn=bn).path for bn in ("frozen", "online")}


@pytest.fixture
def frozen_file(exported_files, tmp_path):
    return shutil.copyfile(exported_files["frozen"], tmp_path / "frozen.onnx")


@pytest.fixture
def online_file(exported_files, tmp_path):
    return shutil.copyfile(exported_files["online"], tmp_path / "online.onnx")
