"""What a process has once: its listener, its connections, its state, and its fork and exit."""
