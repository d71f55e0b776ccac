"""Steps that run as Kubernetes Jobs, and their API client."""
