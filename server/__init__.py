"""Wire formats in and out. Its interface is the command line and HTTP; it exports no Python."""

__all__: list[str] = []
