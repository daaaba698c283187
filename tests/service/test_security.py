import asyncio
import os
import re
import ssl
import subprocess

import pytest

from lab.brokers import Broker
from lab.daemon import Daemon
from lab.processes import ROOT, command, eventually, program
from router.errors import InputError
from router.protocol.topics import Topics, matches
from router.runtime.mqtt import broker
from router.runtime.mqtt.connection import BrokerError

pytestmark = pytest.mark.slow

MANUAL = ROOT / "docs/operations.md"
PASSWORD = "correct-horse-battery"


@pytest.fixture
def tls_broker(tmp_path, keep):
    [recipe] = re.findall(r"```sh\n(openssl .*?)```", MANUAL.read_text(), re.DOTALL)
    recipe = recipe.replace("broker.example.net", "localhost")
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True, capture_output=True)
    passwords = [
        program("mosquitto_passwd"),
        "-c",
        "-b",
        tmp_path / "passwords",
        "router",
        PASSWORD,
    ]
    subprocess.run(passwords, check=True)
    settings = f"""cafile {tmp_path}/ca.crt
certfile {tmp_path}/broker.crt
keyfile {tmp_path}/broker.key
require_certificate true
password_file {tmp_path}/passwords"""
    return keep(Broker(tmp_path, settings)).start()


@pytest.mark.needs("mosquitto", "openssl")
def test_tls_client_certificates_and_passwords(tmp_path, tls_broker, network_file, keep):
    url = f"mqtts://localhost:{tls_broker.port}"
    trust = "--ca-file", tmp_path / "ca.crt"
    identity = "--cert-file", tmp_path / "client.crt", "--key-file", tmp_path / "client.key"
    secret = {**os.environ, "ROUTER_MQTT_USERNAME": "router", "ROUTER_MQTT_PASSWORD": PASSWORD}
    daemon = keep(Daemon(network_file, url, *trust, *identity, env=secret)).start().ready()
    (tmp_path / "secret").write_text(f"{PASSWORD}\r\n")
    login = "--username", "router", "--password-file", tmp_path / "secret"
    assert command("drain", "b", "--broker", url, *trust, *identity, *login).returncode == 0
    eventually(lambda: daemon.metric("router_orders", action="drain"))

    (tmp_path / "wrong").write_text(f"not-{PASSWORD}")
    for options, cause in [
        ((url, *identity, *login), "certificate verify failed"),
        ((url.replace("localhost", "127.0.0.1"), *trust, *identity, *login), "mismatch"),
        ((url, *trust, *login), "no connection"),
        ((url, *trust, *identity, *login[:3], tmp_path / "wrong"), "authorized"),
    ]:
        result = command("undrain", "b", "--broker", *options)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
        assert PASSWORD not in result.stderr + daemon.log


@pytest.mark.needs("mosquitto", "openssl")
def test_a_ca_that_newer_pythons_refuse_is_met_with_a_cure_that_works(tmp_path, tls_broker):
    async def connect(*extensions):
        line = ["openssl", "req", "-x509", "-key", "ca.key", "-subj", "/CN=router-ca", *extensions]
        subprocess.run([*line, "-out", "new.crt"], cwd=tmp_path, check=True)
        files = (tmp_path / name for name in ("new.crt", "client.crt", "client.key"))
        to = broker.Broker.at(f"mqtts://localhost:{tls_broker.port}", "router", PASSWORD, *files)
        to.tls.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
        async with to.connect() as connection:
            return await connection.subscribe(["t"], qos=0)

    with pytest.raises(BrokerError, match="key usage") as refusal:
        asyncio.run(connect())
    assert asyncio.run(connect(*re.findall("`(.*?)`", str(refusal.value))[0].split())) == []


@pytest.mark.parametrize(
    "options",
    [
        ("--broker", f"mqtt://me:{PASSWORD}@127.0.0.1:1"),
        ("--broker", f"mqtt://me:{PASSWORD}/@127.0.0.1:1"),
        ("--broker", f"mqtt://me:12#{PASSWORD}@127.0.0.1:1"),
        ("--password", PASSWORD),
    ],
)
def test_a_password_on_the_command_line_is_refused_and_not_repeated(options):
    result = command("drain", "b", *options)
    assert (result.returncode, PASSWORD in result.stderr) == (2, False)


def test_every_name_is_one_level_of_its_own():
    names = ["a/b", "a%2Fb", "+", "#", "São Paulo", "\ufffe", "a b"]
    topics = [Topics().of("routes", name) for name in names]
    assert len(set(topics)) == len(names)
    assert all(matches("router/routes/+", topic) and topic.isprintable() for topic in topics)
    assert not {"+", "#"} & set("".join(topics))
    assert topics[4] == "router/routes/São Paulo"


@pytest.mark.parametrize("prefix", ["", "a/#", "+", "$SYS", "a/"])
def test_a_prefix_that_changes_the_meaning_of_topics_is_refused(prefix):
    with pytest.raises(InputError):
        Topics(prefix)
