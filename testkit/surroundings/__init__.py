"""Stand-ins for what localspec meets: the Hub, drivers, workers and other programs."""
