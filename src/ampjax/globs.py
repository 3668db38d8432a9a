"""Matching `keep_f32` globs against paths such as "params/block_0/router/kernel"."""

from __future__ import annotations

import difflib
import fnmatch
import re
import warnings
from collections.abc import Iterable


def parse_globs(keep_f32: str | Iterable[str]) -> tuple[str, ...]:
    single = isinstance(keep_f32, str) or not isinstance(keep_f32, Iterable)
    found: tuple = (keep_f32,) if single else tuple(keep_f32)
    if not all(isinstance(glob, str) and glob for glob in found):
        raise TypeError(f"keep_f32= takes globs such as '*/router', but got {keep_f32!r}.")
    return found


class Globs:
    """A glob matches any run of whole components, so "router" and "*/router" both find one anywhere."""

    def __init__(self, globs: tuple[str, ...]):
        self._globs = globs
        self.names_lines = any(re.search(r":\d+$", glob) for glob in globs)
        self._matches: dict[str, list[str]] = {}

    def match(self, path: str) -> str | None:
        """The first glob that matches."""
        if path not in self._matches:
            self._matches[path] = [
                glob for glob in self._globs if fnmatch.fnmatchcase(f"//{path}/", f"*/{glob.strip('/')}/*")
            ]
        return next(iter(self._matches[path]), None)

    def warn_of_unmatched(self) -> None:
        matched = {glob for globs in self._matches.values() for glob in globs}
        for glob in self._globs:
            if glob not in matched:
                near = self._near_misses(glob.strip("*/"))
                hint = f"The nearest are {', '.join(map(repr, near))}." if near else "There are none."
                warnings.warn(
                    f"keep_f32 {glob!r} matches no name scope, path of a weight or source line. {hint} "
                    "Weights that a function closes over have no path.",
                    stacklevel=3,
                )

    def _near_misses(self, word: str) -> list[str]:
        def likeness(path: str) -> float:
            return max(difflib.SequenceMatcher(None, word, part).ratio() for part in (path, *path.split("/")))

        return sorted(sorted(filter(None, self._matches)), key=likeness, reverse=True)[:3]
