"""The back end on SageMaker."""
