"""A job's ranks: launching them, their rendezvous, elastic membership and telemetry."""
