"""Function transformations: rewrite, explain and decompose."""
