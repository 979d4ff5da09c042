"""The queue.

`placement.py` chooses workers, `scheduler.py` sends them orders, and `outcomes.py` handles the end
of an attempt. All state is in `store.py`. Only `server.py` and `requests.py` use the network.
"""
