import os
import subprocess

import pytest

from router.errors import InputError
from router.protocol.topics import Topics, matches
from tests.rig import Broker, Daemon, command, eventually, program

PASSWORD = "correct-horse-battery"


@pytest.fixture
def tls_broker(tmp_path, keep):
    def issue(name, *options):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt"
        line = ["openssl", "req", "-x509", *key, *files, "-subj", f"/CN={name}", *options]
        subprocess.run(line, cwd=tmp_path, check=True, capture_output=True)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    for name in ("localhost", "client"):
        names = "-addext", f"subjectAltName=DNS:{name}", "-addext", "basicConstraints=CA:FALSE"
        issue(name, "-CA", "ca.crt", "-CAkey", "ca.key", *names)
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
certfile {tmp_path}/localhost.crt
keyfile {tmp_path}/localhost.key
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
