"""From prices to published routes: `chooser` makes choices, and `table` turns them into changes."""
