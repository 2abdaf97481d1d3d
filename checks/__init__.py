"""Checks that take too long for `make test`."""

from tools import local_only

local_only.apply()
