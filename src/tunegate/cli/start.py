"""The `tunegate start` command, which serves this machine's live releases again, and its systemd unit."""

import getpass
import os
import sys

from tunegate.cli.endpoints import collecting, known_name, raise_collected
from tunegate.cli.output import Output
from tunegate.core.errors import Report
from tunegate.core.progress import listening
from tunegate.core.system.home import home
from tunegate.pipeline.backend_choice import start_on_this_machine
from tunegate.store.runs import pipeline_names

KEPT_VARIABLES = ("PATH", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "OMP_WAIT_POLICY")
UNIT = """\
[Unit]
Description=tunegate's endpoints
Wants=network-online.target
After=network-online.target nvidia-persistenced.service

[Service]
Type=oneshot
RemainAfterExit=yes
User={user}
{environment}
# One release that cannot start must not take the others with it, and neither must a server that runs out of memory.
ExecStart=-{command}
OOMPolicy=continue
TimeoutStartSec=infinity

[Install]
WantedBy=multi-user.target"""


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"'


def unit(name: str | None) -> str:
    variables = {"TUNEGATE_HOME": str(home())} | {key: os.environ[key] for key in KEPT_VARIABLES if key in os.environ}
    return UNIT.format(
        user=getpass.getuser(),
        environment="\n".join(f"Environment={_quoted(f'{key}={value}')}" for key, value in variables.items()),
        command=" ".join([_quoted(sys.executable), "-m tunegate start", *([known_name(name)] if name else [])]),
    )


def start_releases(name: str | None, output: Output) -> dict[str, str]:
    """Return the address of each pipeline that is served. A failure of one does not keep the others down."""
    failures: list[Report] = []
    served = {}
    for each in [known_name(name)] if name else pipeline_names():
        with collecting(failures), listening(output.note):
            if url := start_on_this_machine(each):
                served[each] = url
                output.say(f"{each} is live at {url}.")
    raise_collected(failures)
    return served
