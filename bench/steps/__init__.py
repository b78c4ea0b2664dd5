"""The steps suite: whole models by the wall clock, each contender in a process of its own."""
