"""Runs a temporary Prefect server until it is stopped: `python -m tunegate.flows.ephemeral PORT`.

Prefect would start one in the caller's process group. Ctrl-C would then end it before the flow could report its end.
"""

import os
import sys
import threading
import time

from tunegate.core.startup import without_garbage_collection


def main() -> None:
    parent = os.getppid()
    os.environ["PREFECT_UI_ENABLED"] = "0"
    with without_garbage_collection():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=True, final=True)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error"))

    def stop_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run()


if __name__ == "__main__":
    main()
