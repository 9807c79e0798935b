"""Running graphs: plans, eager calls, and the checks between an array and generated code."""

from plait.graph.call import Runtime
from plait.runtime import eager

Runtime.run = eager.run
