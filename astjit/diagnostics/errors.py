"""The exceptions and the warning that astjit raises."""


class AstjitError(Exception):
    """The base of every error that astjit raises on its own account."""


class GraphBreakError(AstjitError):
    """Under `full_graph=True`, a statement would have to run as Python."""


class MismatchError(AstjitError):
    """Under `verify=True`, compiled code disagreed with the eager run."""


class ExportError(AstjitError):
    """The target cannot be written as one static graph."""


class FallbackWarning(RuntimeWarning):
    """Code runs eagerly because of a limit or of a fault in astjit. The result is still right."""
