"""Programs that answer one prompt side by side: localspec, its server, and its peers."""
