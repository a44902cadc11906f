"""The one error that is the user's to mend."""


class UserError(Exception):
    """A mistake in the options, the files or the machine.

    The message names the cause and what to do. The command prints it without a traceback.
    """
