"""Hands this module's name over to cupynn's drop-in."""

from cupynn.nerfacc.aliasing import replace

replace()
