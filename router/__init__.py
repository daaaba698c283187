"""Online shortest-path routing.

router = Router(load_network("network.yaml"))
router.observe("ams", "nyc", 38.2)
changed = router.step(now=1.0)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from router.engine.router import Router
    from router.network.loader import build_network, load_network

__all__ = ["Router", "build_network", "load_network"]

_HOMES = {
    "Router": "router.engine.router",
    "load_network": "router.network.loader",
    "build_network": "router.network.loader",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that commands that need no engine do not wait for numba."""
    if name not in _HOMES:
        raise AttributeError(f"module 'router' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
