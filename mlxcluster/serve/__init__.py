"""`mlxcluster serve`: a model over the fleet, behind HTTP.

A replica is a ring of ranks that hold one model between them: `mp` has one replica of all ranks,
and `dp` one for each. A replica's first rank runs its `Engine`, and rank 0 also the HTTP server.
When ranks are lost or join, `node.py` makes a new plan on the fleet's next group.
To follow a request, read `http/apis/`, `http/service.py`, `http/dispatcher.py` and `node.py`.
"""
