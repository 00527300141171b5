import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_wheel_contains_every_package_file(tmp_path):
    source_directory = tmp_path / "source"
    for marker in REPOSITORY_ROOT.glob("*/py.typed"):
        shutil.copytree(
            marker.parent, source_directory / marker.parent.name, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected_paths = {str(path.relative_to(source_directory)) for path in source_directory.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source_directory], check=True
    )
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected_paths
    assert "firmware_profiles/boards/generic.toml" in expected_paths
