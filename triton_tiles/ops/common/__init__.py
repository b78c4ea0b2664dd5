"""What every op shares: checks, registration, autograd and the launch cache."""
