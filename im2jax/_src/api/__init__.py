"""From the arguments that people type to one canonical form, with all validation."""
