"""Failures that the user can mend. The command shows their message, without a traceback."""

import os


class UserError(Exception):
    status = 1


class HubUnreachableError(UserError):
    status = os.EX_UNAVAILABLE
