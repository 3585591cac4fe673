"""What runs in the worker process. It patches torch and Python freely, so no other package may import it."""
