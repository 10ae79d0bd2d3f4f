"""The speculative decoding loop and its parts. It yields events and prints nothing."""
