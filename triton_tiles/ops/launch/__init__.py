"""`launch`: a user's own kernel, with an epilogue."""
