"""Turns a request into a run, and stored arrays back into a policy."""

from reverie.api.cache import use_compilation_cache

use_compilation_cache()
