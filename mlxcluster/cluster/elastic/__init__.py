"""Elastic jobs, which survive a lost rank and admit new ones. docs/survival.md is the manual.

There is no coordinator. Nodes gossip their statuses (`membership.py`), apply one quorum rule to
them (`quorum.py`) and form the next group (`view_change.py`). `merge.py` reports the outcome when
two sides of a partition rejoin. `fleet.py` is the interface for a training loop.
"""
