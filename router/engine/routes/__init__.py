"""From prices to published routes: `selector` makes choices, and `table` makes them changes."""
