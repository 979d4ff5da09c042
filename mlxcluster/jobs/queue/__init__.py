"""The queue.

`placement.py` chooses workers, `scheduler.py` gives them orders, and `ledger.py` says what follows
when an attempt ends. All that they know is in `store.py`. Only `server.py` and `requests.py` use
the network.
"""
