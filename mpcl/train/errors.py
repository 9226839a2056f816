class JobError(Exception):
    """A fault in the user's config, data or machine. It is printed without a traceback."""
