"""Release 0.1.0, as a peer. It comes from the checkout's own history."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "3970d42"
ROOT = Path(__file__).parent.parent


@contextmanager
def checkout() -> Iterator[Path]:
    """A folder with that commit's files. Python that is started in it imports that `router`."""
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)
