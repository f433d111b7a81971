"""The one exception that the command line reports without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class ClassError(UserError):
    """The classes and the classifier don't match. Not every command has the flags that mend it."""


class ImageError(UserError, ValueError):
    """A program passed something that is no image."""
