"""The design-review page, made from spec/, the checks and the counterexamples."""
