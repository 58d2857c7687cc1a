"""Reports on a run, as an HTML page, a Prefect artifact, and a few lines for notifications."""
