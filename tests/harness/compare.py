"""Compares JSON with that of an earlier version, which may have had fewer keys."""


def flatten(value, path=""):
    """Each value and each list's length, by a path such as ".grants[0].bytes"."""
    if isinstance(value, dict):
        parts = {f"{path}.{key}": part for key, part in value.items()}
    elif isinstance(value, list):
        parts = {f"{path}[{index}]": part for index, part in enumerate(value)}
        parts[f"{path}.length"] = len(value)
    else:
        return {path: value}
    return {at: leaf for where, part in parts.items() for at, leaf in flatten(part, where).items()}


def differences(earlier, now, free=()):
    """What `now` lacks or has changed, as {path: (earlier, now)}.

    The keys in `free` must keep only the type of their value, as a time or a wording must.
    """
    now, found = flatten(now), {}
    for path, before in flatten(earlier).items():
        after = now.get(path, ...)
        is_free = path.rpartition(".")[2] in free
        if type(after) is not type(before) or not (is_free or after == before):
            found[path] = (before, after)
    return found
