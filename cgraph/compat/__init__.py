"""Every use of a private or departing Ray name.

If one is gone, cgraph takes a slower path, or says which release of Ray a feature needs.
"""
