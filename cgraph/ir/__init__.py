"""Plain data: the records that `bind` makes, and the plan that the compiler makes of them."""
