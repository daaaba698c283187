"""The state folder, and the router that keeps it up to date."""
