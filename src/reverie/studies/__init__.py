"""Many runs: grids, their execution, aggregate statistics and published scores."""
