"""Runs Prefect's ephemeral server until it is stopped: `python -m tunegate.flows.ephemeral PORT`.

Prefect would start it in the caller's process group. Ctrl-C would then end it before the flow could report its end.
"""

import sys

from prefect.server.api.server import SubprocessASGIServer

if __name__ == "__main__":
    with SubprocessASGIServer(int(sys.argv[1])) as server:
        assert server.server_process is not None
        server.server_process.wait()
