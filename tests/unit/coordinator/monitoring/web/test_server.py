import gzip
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordinator.monitoring.reporter import StatusReporter
from fedbn.errors import FedbnError
from tests.support.status_factories import make_client_status, make_round_record, make_run_status

UNTRUSTED_BOARD = 'a"} 1\nfedbn_forged{x="\\'


@pytest.fixture
def reporter(tmp_path):
    with StatusReporter(tmp_path, http="0") as reporter:
        reporter.record_round(make_round_record(1, a={"accuracy": 10}))
        reporter.record_round(make_round_record(2, a={"accuracy": 70}, b={"accuracy": 80}))
        reporter.publish_status(
            make_run_status(
                make_client_status("a", board=UNTRUSTED_BOARD),
                make_client_status("b", state="failed", temperature_c=None),
            )
        )
        yield reporter


def send_request(reporter, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(reporter.url).netloc)) as connection:
        connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()


def fetch_metrics(reporter):
    families = text_string_to_metric_families(send_request(reporter, "/metrics")[1].decode())
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value for family in families for sample in family.samples
    }


def test_prometheus_metrics_match_run_status(reporter):
    samples = fetch_metrics(reporter)
    assert samples["fedbn_rounds_done", "birds"] == 2
    assert samples["fedbn_broker_connected", "birds"] == 1
    assert samples["fedbn_last_round_score", "accuracy", "birds"] == 75
    assert (samples["fedbn_devices", "birds", "failed"], samples["fedbn_devices", "birds", "silent"]) == (1, 0)
    assert samples["fedbn_device_bytes_total", "a", "birds", "up"] == 1_500_000
    assert samples["fedbn_device_temperature_celsius", "a", "birds"] == 61.2
    assert ("fedbn_device_temperature_celsius", "b", "birds") not in samples
    assert samples["fedbn_device_info", "a", UNTRUSTED_BOARD, "birds", "training"] == 1
    assert send_request(reporter, "/metrics", Accept="application/openmetrics-text; version=1.0.0")[1].endswith(
        b"# EOF\n"
    )


def test_prometheus_metrics_are_served_when_history_is_corrupt(tmp_path):
    (tmp_path / "history.sqlite").write_bytes(bytes(4096))
    with StatusReporter(tmp_path, http="0") as reporter:
        assert send_request(reporter, "/metrics")[0] == 503
        reporter.publish_status(make_run_status())
        assert fetch_metrics(reporter)["fedbn_rounds_done", "birds"] == 2
        assert send_request(reporter, "/charts.json")[0] == 500


def test_final_status_is_served_during_grace_period(tmp_path):
    with ThreadPoolExecutor() as pool, StatusReporter(tmp_path, http="0") as reporter:
        reporter.publish_status(make_run_status(rounds_done=30))
        response_future = pool.submit(lambda: time.sleep(0.3) or send_request(reporter, "/fleet.json"))
    assert json.loads(response_future.result()[1])["finished"]


def test_server_returns_status_json_and_history_csv(reporter):
    status = json.loads(gzip.decompress(send_request(reporter, "/status.json", Accept_Encoding="gzip")[1]))
    assert [client["state"] for client in status["devices"]] == ["training", "failed"]
    assert send_request(reporter, "/history.csv")[1].splitlines()[-1] == b"2,1.5,2,200,20,40,75.0"


def test_server_is_read_only_on_loopback_and_serves_no_other_files(reporter):
    assert reporter.url.startswith("http://127.0.0.1:")
    assert {send_request(reporter, "/", method)[0] for method in ("POST", "PUT", "DELETE")} == {501}
    assert {send_request(reporter, path)[0] for path in ("/server.py", "/../schema.py", "/history.sqlite")} == {404}


def test_server_rejects_unknown_host_header(reporter):
    for host in ("other.example", "127.0.0.1.other.example:80", "localhost.other.example", "", "["):
        assert {send_request(reporter, path, Host=host)[0] for path in ("/", "/status.json", "/metrics")} == {403}
    assert {send_request(reporter, "/", Host=host)[0] for host in ("LOCALHOST:9", "127.0.0.1", "[::1]:80")} == {200}


def test_reporter_rejects_invalid_or_occupied_http_address(reporter, tmp_path):
    for address in ("", "yes", "70000", "-1", "http://localhost:80"):
        with pytest.raises(FedbnError, match="expected PORT or HOST:PORT"), StatusReporter(tmp_path, http=address):
            pass
    with (
        pytest.raises(FedbnError, match="already in use"),
        StatusReporter(tmp_path, http=urlsplit(reporter.url).netloc),
    ):
        pass
