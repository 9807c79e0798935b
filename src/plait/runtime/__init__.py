"""Running graphs: plans, eager calls, and the checks between an array and generated code."""

from plait.core.device_array import DeviceArray
from plait.graph.call import Runtime
from plait.runtime import devices, eager

Runtime.run = eager.run
DeviceArray._imported = devices.imported
