"""The protocols that a back end implements, and the release procedure that all back ends share."""
