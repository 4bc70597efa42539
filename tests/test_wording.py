import pytest

from ldr.wording import like, number, short


@pytest.mark.parametrize(
    ("value", "usual", "without_zeros"),
    [
        (1234567.8, "1,234,568", "1,234,568"),
        (12000.0, "12,000", "12,000"),
        (-2.5, "-2.50", "-2.5"),
        (0.000012345, "0.0000123", "0.0000123"),
        (0.9996, "1.00", "1"),
        (0.0, "0", "0"),
        (3e20, "3e+20", "3e+20"),
        (float("nan"), "unknown", "unknown"),
    ],
)
def test_numbers_are_written_as_people_write_them(value, usual, without_zeros):
    assert (number(value), short(value)) == (usual, without_zeros)


def test_a_number_takes_the_decimals_of_another_and_zero_is_not_negative():
    assert [like(x, 12.3, signed=True) for x in (0.26, -0.01, -1500)] == [
        "+0.3",
        "+0.0",
        "-1,500.0",
    ]
