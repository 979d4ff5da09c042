"""The APIs under /v1. Each translates its own shapes to the service's requests and back."""
