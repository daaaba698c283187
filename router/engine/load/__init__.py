"""From traffic to tolls: `traffic`, then `queues` and `capacity`, then `loads`."""
