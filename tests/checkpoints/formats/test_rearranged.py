import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from screener.checkpoints.formats.rearranged import Interleaved, Transposed
from screener.checkpoints.tensor import Tensor

SIZES = st.integers(1, 5)


class Counted(Tensor):
    name, dtype, file, is_float, remote = "a", "float32", "a", True, False

    def __init__(self, values):
        self.values, self.shape, self.values_read = values.astype(np.float32), values.shape, 0

    def read(self, start, stop):
        self.values_read += stop - start
        return self.values.ravel()[start:stop]


def assert_reads(tensor, expected, data):
    assert tensor.shape == expected.shape
    start, stop = sorted(data.draw(st.integers(0, expected.size)) for _ in "ab")
    np.testing.assert_array_equal(tensor.read(start, stop), expected.ravel()[start:stop])


@given(st.lists(st.integers(1, 70), min_size=2, max_size=3), st.data())
def test_any_span_of_a_transposed_stack(shape, data):
    values = np.arange(np.prod(shape)).reshape(shape)
    assert_reads(Transposed(Counted(values)), values.swapaxes(-1, -2), data)


@given(SIZES, SIZES, SIZES, st.data())
def test_any_span_of_interleaved_parts(count, runs, run, data):
    values = np.arange(count * runs * run).reshape(runs, count, run)
    parts = [Counted(values[:, number]) for number in range(count)]
    assert_reads(Interleaved(parts, run, values.shape), values, data)


def test_matrices_that_are_read_side_by_side_are_each_read_once_in_a_pass():
    stored = [Counted(np.ones((3, 40, 50))) for _ in "ab"]
    views = [Transposed(each) for each in stored]
    for passes in (1, 2):
        assert len(list(zip(*(view.chunks(200) for view in views), strict=True))) == 30
        assert [each.values_read for each in stored] == [passes * 6000] * 2
