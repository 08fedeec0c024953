"""The checks. Every module in this folder is searched for functions marked @check."""

# These run first, so that a run that is short of time has answered what matters most.
FIRST = ("stand_in", "card", "reports", "pytorch", "frameworks", "watchdog", "stacks", "driver")
