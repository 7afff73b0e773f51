"""What can be found wrong with a bench without a sandbox."""

from pytest_lemans.authoring.static.rules import static_findings

__all__ = ["static_findings"]
