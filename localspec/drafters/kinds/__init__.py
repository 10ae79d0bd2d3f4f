"""Each module holds one kind of drafter, from its matching to its drafting. Start with eagle.py."""
