"""What several benchmarks share: models, prompts, recorded replies and child processes."""
