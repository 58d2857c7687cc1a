"""Prefect around the library: retries, logs and artifacts.

`check_model` and `export_model` are public tasks for your own flows. The modules of this package are internal.
"""

from tunegate.tasks.public import check_model, export_model

__all__ = ["check_model", "export_model"]
