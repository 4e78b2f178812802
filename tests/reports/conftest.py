from tests.support.browser import _tab, browser, visit

__all__ = ["_tab", "browser", "visit"]
