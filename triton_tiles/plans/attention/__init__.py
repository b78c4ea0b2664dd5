"""Plans attention that a model writes out. No choice depends on the lengths, so one compile serves them all."""
