"""The one error that is the user's to mend."""


class UserError(Exception):
    """A mistake in the options, the files or the machine.

    The message names the cause and the cure; the command prints it without a traceback.
    """
