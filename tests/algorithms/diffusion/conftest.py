import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Rendering the learning curve takes a third of a short run, and no test here looks at it."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
