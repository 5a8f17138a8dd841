"""Records, identifiers, errors and other definitions that every layer uses."""
