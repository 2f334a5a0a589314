"""The error of a user's mistake. It is defined here because the processor travels without the rest of the package."""


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""
