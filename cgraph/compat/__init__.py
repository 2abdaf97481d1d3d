"""Every use of a private or departing Ray name. Each has a fallback for when the name is gone."""
