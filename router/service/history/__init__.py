"""What happened and why: route changes, link changes and notes, grouped into incidents."""
