"""The built package on real distributions, in virtual machines and in a container.

`roots.py`, `image.py`, `machine.py` and `container.py` run on this machine. `guest` runs inside a
virtual machine, and holds the checks.
"""
