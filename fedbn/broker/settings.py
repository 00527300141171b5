"""Broker addresses and authentication settings."""

from dataclasses import dataclass, field
from pathlib import Path

from fedbn.broker.address import BrokerAddress, parse_address
from fedbn.errors import FedbnError
from fedbn.identifiers import is_valid_name

DEFAULT_KEEPALIVE_S = 30

# The files of a credentials directory, which `fedbn-coordinator provision` writes.
CA_FILE = "ca.crt"
CERT_FILE = "cert.crt"
KEY_FILE = "private.key"
URL_FILE = "broker.url"


@dataclass(frozen=True)
class BrokerSettings:
    """`credentials` is a provisioned directory with defaults for `urls`, `ca_file`, `cert_file` and `key_file`."""

    urls: tuple[str, ...] = field(default=(), repr=False)
    credentials: Path | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    keepalive_s: int = DEFAULT_KEEPALIVE_S

    def __post_init__(self) -> None:
        if self.credentials is not None:
            self._load_credentials(Path(self.credentials))
        if self.key_file and not self.cert_file:
            raise FedbnError("--key-file requires a certificate: add --cert-file")
        if self.password is not None and self.username is None:
            raise FedbnError("a broker password requires a user name: add --username")
        if not 1 <= self.keepalive_s <= 65535:
            raise FedbnError(f"--keepalive is {self.keepalive_s} s: expected 1 to 65535")
        for address in self.parse_addresses():
            if self.has_certificates and not address.uses_tls:
                raise FedbnError(
                    f"{address} is not encrypted and would ignore the certificates: use mqtts:// or wss://"
                )

    @property
    def has_certificates(self) -> bool:
        return bool(self.ca_file or self.cert_file)

    def parse_addresses(self) -> list[BrokerAddress]:
        return [parse_address(url, has_certificates=self.has_certificates) for url in self.urls]

    def read_client_id(self) -> str | None:
        """Return the common name of the provisioned certificate, or `None` without `credentials`.

        Other certificates are ignored, because their common names may be neither valid ids nor unique.
        """
        if self.credentials is None or self.cert_file is None:
            return None
        from cryptography import x509

        try:
            subject = x509.load_pem_x509_certificate(Path(self.cert_file).read_bytes()).subject
        except (OSError, ValueError) as error:
            raise FedbnError(
                f"{self.cert_file} is not a readable certificate: copy the credentials directory again"
            ) from error
        common_names = [str(name.value) for name in subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
        return next(filter(is_valid_name, common_names), None)

    def _load_credentials(self, directory: Path) -> None:
        def require_file(file_name: str) -> Path:
            if not (directory / file_name).is_file():
                raise FedbnError(
                    f"{directory} has no {file_name}: --credentials expects a single credentials directory, "
                    "such as OUT/coordinator or OUT/ID from 'fedbn-coordinator provision --out OUT'"
                )
            return directory / file_name

        for field_name, file_name in (("ca_file", CA_FILE), ("cert_file", CERT_FILE), ("key_file", KEY_FILE)):
            object.__setattr__(self, field_name, getattr(self, field_name) or require_file(file_name))
        if not self.urls:
            object.__setattr__(self, "urls", tuple(require_file(URL_FILE).read_text(encoding="utf-8").split()))
