"""The folder in which tunegate keeps its state on this machine."""

import os
import stat
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("TUNEGATE_HOME") or "~/.tunegate").expanduser().absolute()


def private_folder(name: str) -> Path:
    """Return a folder of the home that may hold rows. It is made if need be, and closed to other users.

    The home itself is closed only if it is made here, as it may be a folder that the user has other things in.
    """
    folder = home() / name
    home().mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    folder.mkdir(mode=stat.S_IRWXU, exist_ok=True)
    found = folder.stat()
    if found.st_mode & (stat.S_IRWXG | stat.S_IRWXO) and found.st_uid == os.getuid():
        folder.chmod(stat.S_IRWXU)
    return folder
