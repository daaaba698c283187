"""The broker that the options describe, and where state goes unless they say."""

import os
from argparse import Namespace
from pathlib import Path

from router.network.files import read_lines
from router.runtime.mqtt.broker import Broker


def broker_from(options: Namespace) -> Broker:
    password = os.environ.get("ROUTER_MQTT_PASSWORD") or None
    if options.password_file:
        password = next(read_lines(options.password_file), "").rstrip("\n")
    username = options.username or os.environ.get("ROUTER_MQTT_USERNAME")
    certificates = options.ca_file, options.cert_file, options.key_file
    return Broker.at(options.broker, username, password, *certificates)


def state_home() -> Path:
    return (
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hindsight-router"
    )
