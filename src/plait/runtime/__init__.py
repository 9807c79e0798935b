"""Running graphs: plans, eager calls, and the checks between an array and generated code."""
