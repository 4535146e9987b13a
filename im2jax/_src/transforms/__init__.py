"""What acts on whole programs: rewrite, enable, explain and decompose."""
