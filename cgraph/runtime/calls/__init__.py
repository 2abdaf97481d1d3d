"""Direct calls: the client in the caller, and the server in the actor."""
