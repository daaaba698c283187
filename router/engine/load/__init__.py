"""From reports of traffic to each queue's load, capacity and marginal delay.

`estimator.py` is the stage, and `loads.py` its result.
"""
