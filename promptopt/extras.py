"""Optional packages."""

from importlib.util import find_spec

from promptopt.errors import UserError


def require(package: str, setting: str, extra: str | None = None) -> None:
    """Refuse a setting whose package is missing. Its extra has the same name by default. Nothing is imported."""
    spec = find_spec(package)
    # A folder of logs with the package's name is found too, as a package with no origin.
    if spec is None or spec.origin is None:
        raise UserError(
            f'{setting} needs the {package} package. In the checkout, run: pip install ".[{extra or package}]"'
        )
