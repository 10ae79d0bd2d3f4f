"""The engine decodes: it turns a prompt and a request into a stream of events, and does no I/O.

Start with `step` in loop.py. sequence.py holds one request's state, spec_decode chooses what to
draft, costs says what a batch takes, and sampling picks the tokens.
"""
