"""Keeps the items of a set, and the keys of a dict, from repeating. No grammar can do that.

The grammar marks the opening bracket of such a container with a capture. From there `scanner`
follows the JSON, and `guard` takes tokens out of the grammar's masks.
"""

CAPTURE = "tokenloom_distinct"
