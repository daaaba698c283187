"""A virtual machine with no network card, which boots, runs one command and shuts down."""

import re
import subprocess
import threading
from collections.abc import Callable

from lab.distros.image import Image

LONGEST_SECONDS = 3600
SUCCESS = "lab: exit 0"
"""What `lab-checks.service` prints last, if all is well."""
ESCAPES = re.compile(r"\x1b\[[^a-zA-Z]*[a-zA-Z]|\x1b\].*?(\a|\x1b\\)")
"""With which systemd resets the console."""
QEMU = (
    *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "2048", "-nic", "none"),
    *("-display", "none", "-monitor", "none", "-serial", "stdio", "-no-reboot"),
    # The guest's clock counts instructions, so it sees a steady processor however busy ours is.
    *("-icount", "shift=0"),
    *("-device", "nvme,serial=root,drive=root"),
)
KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet loglevel=2 panic=-1 systemd.show_status=no"
    " systemd.mask=serial-getty@ttyS0.service systemd.wants=lab-checks.service"
    " mitigations=off"  # They are slow to emulate.
)


def boot(image: Image, command: str, show: Callable[[str], object]) -> bool:
    """Whether the command, which must have no double quote, succeeded. The disk keeps changes."""
    line = [*QEMU, "-drive", f"file={image.disk},format=raw,if=none,id=root,cache=unsafe"]
    line += ["-kernel", image.kernel]
    line += ["-append", f'{KERNEL_OPTIONS} systemd.setenv="LAB_COMMAND={command}"']
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    has_succeeded = False
    with subprocess.Popen(line, text=True, errors="replace", **pipes) as qemu:
        deadline = threading.Timer(LONGEST_SECONDS, qemu.kill)
        deadline.start()
        try:
            for said in (ESCAPES.sub("", each).rstrip() for each in qemu.stdout):
                if said == SUCCESS:
                    has_succeeded = True
                elif said:
                    show(said)
        finally:
            deadline.cancel()
            qemu.kill()
    return has_succeeded
