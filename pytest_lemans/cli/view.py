"""Read a run in the browser, or export it as static pages."""

from pytest_lemans.viewer.main import declare, run

__all__ = ["declare", "run"]
