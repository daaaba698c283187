"""Finding whether a firewall drops the packets that the overlay needs, from its rules alone."""
