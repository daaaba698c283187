"""Reading versions, modules and privileges."""

import gzip
import os
import re
from contextlib import suppress
from pathlib import Path
from socket import if_nameindex

from router.agent.doctor.facts import System
from router.agent.doctor.gather.reading import locate, read, run
from router.agent.doctor.requirements import MODULES
from router.agent.linux.names import OUTER_DEVICE
from router.agent.linux.programs import missing_capabilities

PAYLOAD_WRITE = "add table netdev t; add chain netdev t c; add rule netdev t c @ll,0,8 set 0"
WHOLE_UID_MAP = ["0", "0", str(2**32 - 1)]


def observe(*, may_load_modules: bool = False) -> System:
    kernel, lacking = os.uname().release, missing_capabilities()
    programs = {it: _version_of(it, may_load_modules) for it in ("ip", "nft", "tc")}
    return System(
        kernel,
        programs,
        _missing_modules(kernel),
        lacking,
        os.geteuid() == 0,
        None if lacking else _may_write_payloads(),
    )


def is_nftables_loaded() -> bool:
    """Merely listing its rules would load it."""
    loaded = _loaded_modules()
    if loaded is None or "nf_tables" in loaded or OUTER_DEVICE in dict(if_nameindex()).values():
        return True
    kernel = os.uname().release
    is_listed = "/nf_tables.ko" in read(f"/lib/modules/{kernel}/modules.builtin")
    return is_listed or "CONFIG_NF_TABLES=y" in _configuration(kernel)


def _version_of(program: str, may_load_modules: bool) -> str | None:
    """Even `nft -V` opens a socket that loads a module, so its file may be searched instead."""
    if not (path := locate(program)):
        return None
    if program == "nft" and not (may_load_modules or is_nftables_loaded()):
        return " ".join(re.findall(r"\0(\d\.\d+\.\d+)\0", read(path)))
    return run(program, "-V").text


def _loaded_modules() -> set[str] | None:
    """None for a kernel that is built without any."""
    if not Path("/proc/modules").exists():
        return None
    return {line.partition(" ")[0] for line in read("/proc/modules").splitlines()}


def _missing_modules(kernel: str) -> frozenset[str] | None:
    options = dict(re.findall(r"^CONFIG_(\w+)=([ym])$", _configuration(kernel), re.MULTILINE))
    lists = "".join(read(f"/lib/modules/{kernel}/modules.{it}") for it in ("dep", "builtin"))
    present = {*(_loaded_modules() or ()), *re.findall(r"(\w+)\.ko", lists)}
    # A container does not see the files, which the kernel loads from the host's folder.
    enough = ("y",) if lists else ("y", "m")
    missing = {it for it, option in MODULES.items() if options.get(option) not in enough} - present
    return frozenset(missing) if options or lists or not missing else None


def _configuration(kernel: str) -> str:
    with suppress(OSError):
        return gzip.decompress(Path("/proc/config.gz").read_bytes()).decode(errors="replace")
    return read(f"/boot/config-{kernel}")


def _may_write_payloads() -> bool | None:
    """With `--check`, the kernel judges a transaction and then abandons it."""
    if read("/proc/self/uid_map").split() in (WHOLE_UID_MAP, []):
        return True
    if not is_nftables_loaded():
        return None
    return "not permitted" not in run("nft", "--check", PAYLOAD_WRITE).text
