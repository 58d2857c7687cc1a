"""Fine-tune a language model and serve it, with a gate at every stage.

The names in `__all__` are public, as are the command line, the pipeline and suite files and the flow's parameters.
So are the Prefect tasks in `tunegate.tasks`. The other modules of this package are internal.
"""

from tunegate.api.calls import check_model, export_model
from tunegate.core.errors import TunegateError
from tunegate.core.findings import Report

__all__ = ["Report", "TunegateError", "check_model", "export_model"]
