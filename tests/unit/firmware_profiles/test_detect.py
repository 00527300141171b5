import pytest

from firmware_profiles.detect import resolve_profile
from tests.support.boards import write_files


@pytest.mark.parametrize(
    ("model", "compatible", "expected"),
    [
        ("Raspberry Pi Zero 2 W Rev 1.0\0", "", "raspberry-pi-zero-2-w"),
        ("Raspberry Pi 3 Model B Plus Rev 1.3\0", "", "raspberry-pi-3b-plus"),
        ("Raspberry Pi 4 Model B Rev 1.4\0", "", "raspberry-pi-4"),
        ("Raspberry Pi 400 Rev 1.0\0", "", "raspberry-pi-4"),
        ("Raspberry Pi 5 Model B Rev 1.0\0", "", "raspberry-pi-5"),
        ("NVIDIA Jetson Nano Developer Kit\0", "nvidia,jetson-nano\0nvidia,tegra210\0", "jetson-nano"),
        ("NVIDIA Jetson Xavier NX Developer Kit\0", "nvidia,tegra194\0", "jetson-xavier-nx"),
        ("NVIDIA Orin Nano Developer Kit\0", "nvidia,tegra234\0", "jetson-orin-nano"),
        ("NVIDIA Jetson Orin NX Engineering Reference Developer Kit\0", "nvidia,tegra234\0", "jetson-orin-nx"),
        ("Carrier board\0", "nvidia,p3768-0000+p3767-0000\0nvidia,p3767-0000\0nvidia,tegra234\0", "jetson-orin-nx"),
        ("Carrier board\0", "nvidia,p3767-0005\0nvidia,tegra234\0", "jetson-orin-nano"),
        ("NVIDIA Jetson AGX Thor Developer Kit\0", "nvidia,p3834-0008\0nvidia,tegra264\0", "jetson-thor"),
        ("Jetson AGX Orin\0", "nvidia,tegra234\0", "jetson-agx-orin"),
        ("Some carrier board\0", "vendor,carrier\0nvidia,tegra194\0", "jetson-xavier-nx"),
        ("Some other board\0", "vendor,chip\0", "generic"),
        (None, None, "generic"),
    ],
)
def test_resolve_profile_detects_board_from_device_tree(tmp_path, model, compatible, expected):
    if model is not None:
        write_files(tmp_path / "proc/device-tree", model=model, compatible=compatible)
    assert resolve_profile(None, tmp_path).name == expected


@pytest.mark.parametrize(
    ("l4t_release", "name", "expected_versions"),
    [
        (32, "jetson-xavier-nx", (14, 7)),
        (35, "jetson-xavier-nx", (20, 9)),
        (35, "jetson-orin-nano", (20, 9)),
        (36, "jetson-orin-nano", (20, 10)),
        (36, "jetson-orin-nano-jetpack5", (20, 9)),
    ],
)
def test_resolve_profile_selects_opset_and_ir_version_by_jetpack(tmp_path, l4t_release, name, expected_versions):
    write_files(tmp_path / "etc", nv_tegra_release=f"# R{l4t_release} (release), REVISION: 4.1")
    profile = resolve_profile(name, tmp_path)
    assert (profile.opset, profile.ir_version) == expected_versions
