"""The planner: the cost of each unit count on recorded traffic, and the cheapest one."""
