"""How a job ends when something outside the loop says so: signals, clocks, stalls, launchers."""
