"""The Prefect flow, which calls the stages in order, and the code that deploys and follows it."""
