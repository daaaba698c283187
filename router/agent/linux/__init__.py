"""The Linux layer: observe the kernel, compare it with the desired state, apply the difference.

Its calls block, so the event loop makes them in threads.
"""
