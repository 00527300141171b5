import click

from coordinator.monitoring.terminal import render_table
from tests.support.status_factories import make_client_status, make_run_status

UNTRUSTED_TEXT = "[red]\x1b[2J\x9b1m\r\n\u202e"


def test_table_shows_round_progress_and_client_rows():
    status = make_run_status(
        make_client_status("pi-2"),
        make_client_status(
            "barn", state="silent", last_seen_age_s=400, temperature_c=None, metrics={}, undervoltage=True
        ),
        make_client_status("pi-1", state="failed", last_error="out of memory", metrics={"loss": 2, "mae": 0.125}),
        quorum=3,
    )
    assert [click.unstyle(line) for line in render_table(status)] == [
        "Run birds (fedbn): round 3 of 30, about 10 min left",
        "1 answered, 3 needed; awaiting pi-2; waiting for 1 more device; deadline in 45 s",
        "",
        "device  state           board            temp  samples   accuracy      up   down  last error",
        "barn    silent 7 min    raspberry-pi-4           1,200             1.5 MB  42 kB  undervoltage",
        "pi-1    failed          raspberry-pi-4  61 °C    1,200  mae 0.125  1.5 MB  42 kB  out of memory",
        "pi-2    training 40%    raspberry-pi-4  61 °C    1,200      91.2%  1.5 MB  42 kB",
    ]


def test_table_escapes_control_characters_in_client_text():
    lines = render_table(
        make_run_status(
            make_client_status("pi", board=UNTRUSTED_TEXT, last_error=UNTRUSTED_TEXT, metrics={UNTRUSTED_TEXT: 1})
        )
    )
    assert all(click.unstyle(line).isprintable() for line in lines)
    assert lines[-1].count(r"[red]\x1b[2J\x9b1m") == 3
