"""The transforms of whole programs: rewrite, freeze, enable, explain and decompose."""
