import pytest

from fedbn.errors import FedbnError
from firmware_profiles.registry import MAX_PROFILE_BYTES, list_profile_names, load_profile


def test_load_profile_accepts_every_built_in_profile():
    assert [load_profile(name).name for name in list_profile_names()] == list_profile_names()


def test_load_profile_extends_built_in_profile_when_file_has_bom_and_crlf(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_bytes('extends = "raspberry-pi-4"\r\nmax_threads = 1\r\n'.encode("utf-8-sig"))
    profile = load_profile(str(path))
    assert (profile.name, profile.thread_count, profile.pause_at_c) == ("custom", 1, 78)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("max_thread = 2", "did you mean 'max_threads'"),
        ('name = "other"', "unknown key 'name'"),
        ('extends = "raspberry-pi5"', "did you mean 'raspberry-pi-5'"),
        ("opset = 99", "opset: expected less than or equal to 20, not 99"),
        ('max_threads = "2"', "max_threads: expected a valid integer"),
        ('providers = ["CPU"]', "providers.0: .*ExecutionProvider"),
        ("opset = 20\nir_version = 7", "needs ir_version 9"),
        ("pause_at_c = 60", "must be below pause_at_c"),
        ("opset = ", "not valid TOML"),
        pytest.param("#" * (MAX_PROFILE_BYTES + 1), "exceeds the limit", id="oversized"),
    ],
)
def test_load_profile_error_names_cause(tmp_path, content, expected_message):
    path = tmp_path / "custom.toml"
    path.write_text(content)
    with pytest.raises(FedbnError, match=expected_message):
        load_profile(str(path))
