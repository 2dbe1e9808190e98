import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.data.sheets import seconds


@given(st.integers(0, 5), st.integers(0, 59), st.integers(0, 59), st.integers(0, 99))
def test_a_time_reads_the_same_in_each_notation(hours, minutes, whole, hundredths):
    value, rest = (
        3600 * hours + 60 * minutes + whole + hundredths / 100,
        f"{whole:02}.{hundredths:02}",
    )
    forms = [f"{value}", f"{value:,.2f}", f"{hours}:{minutes:02}:{rest}"]
    for form in (*forms, f"{60 * hours + minutes}:{rest}", f"{value:.6E}", f"{value} sec"):
        for cell in (form, form.translate(str.maketrans(",.", ".,"))):
            assert seconds(cell) == pytest.approx(value)


def test_what_is_no_time_gives_none():
    assert {seconds(cell) for cell in ("", "1:5", "1:60", "nan", "-3", "1.2.3", "1e99")} == {None}
    assert (seconds("1,234"), seconds("1,234", ","), seconds("12:05:00 AM")) == (1.234, 1234, 300)
