"""The limit on a process's open files, of which each connection is one."""

import resource

ENOUGH = 1 << 16


def raise_file_limit() -> int:
    """As far as the process may, for itself and its children. Returns the limit."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (ENOUGH if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < min(hard, ENOUGH):
        soft = min(hard, ENOUGH)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    return soft
