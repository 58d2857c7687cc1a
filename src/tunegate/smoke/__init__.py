"""The smoke test's requests, and the replies of an endpoint."""
