"""Runs the real flow in this process. It imports no more than the flow does, so that a test can see what that is."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

STAGES = ["plan", "train", "export", "validate", "evaluate", "serve"]


def run_stages(path, *overrides, listener=lambda event: None, flow_run_id=None, **parameters):
    """Call the real flow with each task replaced by its stage, so that no Prefect server is needed."""
    from tunegate.flows import train_and_serve as flow
    from tunegate.tasks import context, stages

    runs = []
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(
                stages, **{name: getattr(stages, name).__wrapped__ for name in [*STAGES, "trial", "publish"]}
            )
        )
        stack.enter_context(patch.object(context, "forward", lambda _notified, event: listener(event)))
        stack.enter_context(patch.object(context, "flow_run", SimpleNamespace(id=flow_run_id)))
        stack.enter_context(patch.object(flow, "completed", runs.append))
        flow.train_and_serve.fn(str(path), list(overrides), **parameters)
    return runs[0]
