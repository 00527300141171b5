"""A provisioned fleet, with Mosquitto running the generated configuration unmodified."""

from coordinator.provisioning.fleet import provision_fleet
from tests.support.brokers import BrokerProcess, find_executable, find_free_port


class ProvisionedMosquitto(BrokerProcess):
    """`output_directory / NAME` is the credentials directory of the coordinator or of a client."""

    def __init__(self, output_directory, *client_ids, host="127.0.0.1"):
        self.output_directory, port = output_directory, find_free_port()
        url = provision_fleet(output_directory, client_ids, hosts=[host], port=port).url
        command = [find_executable("mosquitto"), "-c", output_directory / "mosquitto.conf"]
        super().__init__(command, port, output_directory.with_suffix(".log"))
        self.url = url
