"""Runs cgraph's device code on a GPU host that has no network: `python -m checks.gpu`.

The supervisor (`__main__`, `setup`, `runner`, `processes`, `report` and the list in `cases`) uses
only the standard library, as Ray may still be packed. The rest runs in its `worker`, or in actors.
"""
