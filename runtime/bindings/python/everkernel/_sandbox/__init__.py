"""Runs strangers' programs, which chat templates and grammars are, in processes of their own and within limits.

Jinja's sandbox limits what a template can reach, but not its time or memory: one multiplication can take all of either.
Only a process can be stopped at any point. This package imports nothing of the library, so that one starts quickly.
"""

SECONDS, MEMORY_BYTES, OUTPUT_BYTES = 1, 256 << 20, 4 << 20
