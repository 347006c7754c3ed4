"""Hands this module's name over to cupynn's drop-in."""

from cupynn.tinycudann import _replace

_replace(__name__)
