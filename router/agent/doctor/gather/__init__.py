"""Reading the host for the checks. Nothing here changes it, or makes it load a module."""
