import pytest

from fedbn.broker.address import BrokerAddress, parse_address
from fedbn.errors import FedbnError


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hub.example", BrokerAddress("mqtts", "hub.example", 8883)),
        ("192.0.2.7:1883", BrokerAddress("mqtts", "192.0.2.7", 1883)),
        ("localhost.example", BrokerAddress("mqtts", "localhost.example", 8883)),
        ("localhost", BrokerAddress("mqtt", "localhost", 1883)),
        ("127.0.0.2:99", BrokerAddress("mqtt", "127.0.0.2", 99)),
        ("[::1]", BrokerAddress("mqtt", "::1", 1883)),
        ("mqtt://hub.example/", BrokerAddress("mqtt", "hub.example", 1883)),
        ("MQTTS://localhost", BrokerAddress("mqtts", "localhost", 8883)),
        ("ws://hub.example", BrokerAddress("ws", "hub.example", 80, "/mqtt")),
        ("wss://hub.example/edge?token=1", BrokerAddress("wss", "hub.example", 443, "/edge?token=1")),
    ],
)
def test_parse_address_applies_default_scheme_port_and_path(url, expected):
    assert parse_address(url) == expected


@pytest.mark.parametrize(
    "url", ["", "http://hub", "hub:0", "hub:70000", "hub:x", "mqtt://", "hub/topic", "a..b", "[::"]
)
def test_parse_address_rejects_invalid_url(url):
    with pytest.raises(FedbnError, match="is not a broker address"):
        parse_address(url)
