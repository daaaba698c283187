"""What the active daemon publishes, and keeping the broker's copy of the routes right."""
