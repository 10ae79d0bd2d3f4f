"""The context that a plan starts with, and the longest that it may get.

The long default is not worth giving anything up for. So a plan is first made to fit at a shorter
context, which memory that is then spare lengthens.
"""

from localspec.config import BASE_CTX, LoadConfig


def longest_context(config: LoadConfig, trained_for: int) -> int:
    """Without a check of memory, only a server takes the long default: agents need it."""
    is_long = config.use == "server" or (config.fit and config.use != "measurement")
    return min(
        config.ctx, trained_for, config.ctx if is_long or "ctx" in config.given else BASE_CTX
    )


def first_context(config: LoadConfig, trained_for: int) -> int:
    longest = longest_context(config, trained_for)
    return min(longest, BASE_CTX) if config.fit and "ctx" not in config.given else longest
