"""The checks. Every module in this folder is searched for functions marked @check."""

# A card may be at hand only briefly, so the riskiest groups come first. Parking could leave the
# driver in a bad state, so it comes last and alone. A group that is not named ends the second run.
RUNS = (
    ("stand_in", "reports", "pytorch", "throttled", "borrowing", "watchdog", "vulkan"),
    ("card", "driver", "frameworks", "stacks", "routes", "compute"),
    ("parking",),
)
