"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """A problem with a file or an option. The message names it and the cure, and is shown without a traceback."""
