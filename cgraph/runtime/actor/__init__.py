"""What runs inside an actor: an agent that obeys the driver, and one loop for all graphs."""
