"""One file per loss, holding its maths. What they share is in `common`."""
