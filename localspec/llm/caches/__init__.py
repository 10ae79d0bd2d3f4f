"""Reading no prompt twice. Start at slot_manager.py, and at keeper.py for what goes to disk."""
