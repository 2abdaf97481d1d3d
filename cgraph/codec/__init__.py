"""Values to messages and back. A `Sender` picks each encoding, and a `Receiver` undoes it."""
