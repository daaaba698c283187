"""From measurements to prices: `reports`, then `estimates`, then `prices`."""
