"""What an engine version and an instance offer, and the resolved serving plan."""
