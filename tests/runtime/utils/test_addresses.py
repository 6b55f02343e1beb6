from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod import RtiodError
from rtiod_runtime.redaction import redact_address
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.utils.images import read_image
from support import run_cli


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("http://cam:80/video?user=admin&password=p@S3cr3t", "http://cam:80/video"),
        ("http://cam?key=S3cr3t#S3cr3t", "http://cam"),
        ("rtsp://admin:p@S3cr3t@cam:554/1", "rtsp://cam:554/1"),
        ("rtsp://admin:S3@cr/3t@cam/1", "rtsp://cam/1"),
        ("rtsp://admin:1234?S3cr3t@cam/1", "rtsp://cam/1"),
        ("rtsp://admin:S3=cr/3t@cam/1", "rtsp://…"),
        ("rtsp://admin:S3cr3t@[fe80::1]/1", "rtsp://[fe80::1]/1"),
        ("rtsp://cam/user=a_password=S3/cr@3t_channel=1", "rtsp://cam/user=a_password="),
        ("rtsp:/admin:S3cr3t@cam/1", "rtsp://cam/1"),
        ("srt://cam:9000?passphrase=S3cr3t", "srt://cam:9000"),
    ],
)
def test_redact_address_any_password_location_removes_it(address, expected):
    assert redact_address(address) == expected


@given(
    st.lists(st.sampled_from([*"@:/?#&%! []", "12"]), max_size=4).map(
        lambda characters: "SECRET".join(["", *characters, ""])
    ),
    st.sampled_from(["rtsp://admin:{}@cam/1", "http://cam:81/v?user=a&pwd={}", "rtsp://cam/user=a&password={}"]),
)
def test_open_sources_punctuation_in_password_does_not_leak(password, template):
    try:
        displayed = open_sources([template.format(password)])[0].name
    except RtiodError as error:
        displayed = str(error)
    assert "SECRET" not in displayed.upper()


@pytest.mark.parametrize(
    "command",
    [
        "detect {}",
        "detect a.jpg --out={}",
        "calib latency --images {}",
        "history {}",
        "{}",
        "serve --backend {}",
        "serve 0 --model {}",
    ],
)
def test_cli_error_with_address_omits_password(command):
    status, out, errors = run_cli(*command.format("rtsp://admin:S3cr3t@127.0.0.1/1?pwd=S3cr3t").split())
    assert status
    assert "Error: " in errors
    assert "S3cr3t" not in out + errors


def test_read_image_address_as_path_omits_password():
    with pytest.raises(RtiodError, match=r"http://127\.0\.0\.1/a\.jpg does not exist"):
        read_image(Path("http://admin:S3cr3t@127.0.0.1/a.jpg"))


def test_open_sources_environment_reference_resolves(monkeypatch):
    monkeypatch.setenv("FRONT", "rtsp://admin:S3cr3t@127.0.0.1/1")
    assert open_sources(["env:FRONT"])[0].name == "rtsp://127.0.0.1/1"
    with pytest.raises(RtiodError, match="REAR is empty or not set"):
        open_sources(["env:REAR"])
