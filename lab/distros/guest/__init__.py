"""What runs inside a virtual machine. Unlike the rest of the lab, it changes the machine it is on.

To check a new feature, write a function that takes the `Testbed`, and list it in `__main__.py`.
A check leaves the network as it found it.
"""
