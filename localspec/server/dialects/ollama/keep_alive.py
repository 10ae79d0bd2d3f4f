"""Ollama's `keep_alive`: a number of seconds, or a duration such as "1h30m"."""

import math
import re

from localspec.server.failures import invalid

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"[0-9]{1,20}(?:\.[0-9]{1,20})?", "|".join(filter(None, _UNITS))


def seconds_to_keep(keep_alive: float | str | None) -> float | None:
    """A negative time means for ever."""
    if keep_alive is None or keep_alive == "":
        return None
    if isinstance(keep_alive, str):
        if not re.fullmatch(rf"-?({_NUMBER}|({_NUMBER}({_UNIT})){{1,8}})", keep_alive):
            raise invalid('`keep_alive` is neither seconds nor a time such as "5m".', "keep_alive")
        terms = re.findall(rf"({_NUMBER})({_UNIT}|)", keep_alive)
        sign = -1 if keep_alive.startswith("-") else 1
        keep_alive = sign * sum(float(number) * _UNITS[unit] for number, unit in terms)
    return math.inf if keep_alive < 0 else keep_alive
