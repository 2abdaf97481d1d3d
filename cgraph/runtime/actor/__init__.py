"""What runs inside an actor: a host that obeys the driver, and one loop for all graphs."""
