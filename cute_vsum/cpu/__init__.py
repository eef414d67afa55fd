"""The same contract for CPU tensors, in numpy. Like the kernels, it takes addresses and axes.

numpy stays on the calling thread, whose handling of subnormals we can set, and rounds as IEEE 754 says.
"""

from cute_vsum.cpu.boxes import CpuLauncher
from cute_vsum.cpu.groups import CpuGroupsLauncher
from cute_vsum.cpu.sums import Summation, round_states
